"""Embeddings, rerank and score. Each input is prefilled, and cached, like any prompt."""

import base64
import time

import numpy as np
from aiohttp import web
from numpy.typing import NDArray

from sim.pod.backend import BACKEND, Prompts, encode_prompts
from sim.pod.tokenizer import Tokens, tokenize
from sim.pod.wire import ApiError, Body, Json, json_reply, read_body, reply_id

routes = web.RouteTableDef()
_DIMENSIONS = 64


class _EmbeddingBody(Body, kw_only=True):
    input: Prompts
    encoding_format: str | None = None


class _RerankBody(Body, kw_only=True):
    query: str
    documents: list[str]
    top_n: int | None = None


class _ScoreBody(Body, kw_only=True):
    text_1: str | list[str] | None = None
    text_2: str | list[str] | None = None
    queries: str | list[str] | None = None
    documents: str | list[str] | None = None


@routes.post("/v1/embeddings")
async def embeddings(request: web.Request) -> web.Response:
    body = await read_body(request, _EmbeddingBody)
    prompts = encode_prompts(body.input)
    head = await _prefill(request, body, prompts, "embd-")
    is_packed = body.encoding_format == "base64"
    vectors = [base64.b64encode(v.data).decode() if is_packed else v.tolist() for v in map(_embed, prompts)]
    data = [{"index": i, "object": "embedding", "embedding": vector} for i, vector in enumerate(vectors)]
    return json_reply({**head, "object": "list", "data": data})


@routes.post("/rerank")
@routes.post("/v1/rerank")
@routes.post("/v2/rerank")
async def rerank(request: web.Request) -> web.Response:
    body = await read_body(request, _RerankBody)
    head, scores = await _score(request, body, [body.query], body.documents, "rerank-")
    results = [
        {"index": i, "document": {"text": body.documents[i]}, "relevance_score": scores[i]}
        for i in sorted(range(len(scores)), key=lambda i: -scores[i])[: body.top_n or None]
    ]
    return json_reply({**head, "results": results})


@routes.post("/score")
@routes.post("/v1/score")
async def score(request: web.Request) -> web.Response:
    body = await read_body(request, _ScoreBody)
    queries, documents = _texts(body.text_1 or body.queries), _texts(body.text_2 or body.documents)
    head, scores = await _score(request, body, queries, documents, "score-")
    data = [{"index": i, "object": "score", "score": value} for i, value in enumerate(scores)]
    return json_reply({**head, "object": "list", "data": data})


async def _score(
    request: web.Request, body: Body, queries: list[str], documents: list[str], prefix: str
) -> tuple[Json, list[float]]:
    if len(queries) == 1:
        queries = queries * len(documents)
    if len(queries) != len(documents):
        raise ApiError("Input lengths must be either 1:1, 1:N or N:N")
    pairs = list(zip(map(tokenize, queries), map(tokenize, documents), strict=True))
    head = await _prefill(request, body, [np.concatenate(pair) for pair in pairs], prefix)
    return head, [float(_embed(query) @ _embed(document)) for query, document in pairs]


async def _prefill(request: web.Request, body: Body, prompts: list[Tokens], prefix: str) -> Json:
    with request.app[BACKEND].job(request, body, prompts, 1) as job:
        await job.finish()
    tokens = sum(map(len, prompts))
    usage = {"prompt_tokens": tokens, "total_tokens": tokens, "completion_tokens": 0}
    return {"id": reply_id(request, prefix), "created": int(time.time()), "model": job.model, "usage": usage}


def _embed(tokens: Tokens) -> NDArray[np.float32]:
    """A bag of words, so that texts that share words lie close."""
    counts = np.bincount(tokens.view(np.int64) % _DIMENSIONS, minlength=_DIMENSIONS)
    return np.asarray(counts / (np.linalg.norm(counts) or 1), np.float32)


def _texts(value: str | list[str] | None) -> list[str]:
    return [value] if isinstance(value, str) else value or []
