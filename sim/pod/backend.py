"""A pod's engines and models, and the checks that vLLM makes before it queues a request."""

import time

import numpy as np
from aiohttp import web

from sim.engine import Engine, EngineRequest
from sim.pod.config import PodConfig
from sim.pod.live import Job, LiveEngine, Sequence
from sim.pod.tokenizer import VOCABULARY_SIZE, Tokens, block_hashes, continuation, tokenize
from sim.pod.wire import ApiError, Body, GenerationBody, LateError

# The model stops by itself after this many tokens, if the request sets no limit.
NATURAL_REPLY_TOKENS = 32
MAX_SEQUENCES = 16_384
MAX_REQUEST_TOKENS = 1 << 24  # over all of them, with their output


class Backend:
    def __init__(self, config: PodConfig) -> None:
        self.config = config
        self.engines = [
            LiveEngine(Engine(config.profile, config.block_size, config.blocks), config.time_scale)
            for _ in range(config.data_parallel)
        ]
        self.max_model_len = min(config.max_model_len, self.engines[0].model.capacity_tokens)
        self.adapters = {name: name for name in config.loras}  # name to path
        self.started_at = time.time()

    def model_name(self, name: str | None) -> str:
        if name and name != self.config.model and name not in self.adapters:
            message = f"The model `{name}` does not exist. Valid aliases: {self.config.model}."
            raise ApiError(message, "model", 404, "NotFoundError")
        return name or self.config.model

    def job(
        self,
        request: web.Request,
        body: Body,
        prompts: list[Tokens],
        max_tokens: int | None,
        copies: int = 1,
        forced_output: list[int] | None = None,
    ) -> Job:
        """Check a request and make its job, not yet started."""
        model = self.model_name(body.model)
        if body.cache_salt == "":
            raise _bad_parameter(
                "Parameter 'cache_salt' must be a non-empty string if provided.", "cache_salt"
            )
        if isinstance(body, GenerationBody) and (value := body.temperature or 0) < 0:
            raise _bad_parameter(f"temperature must be non-negative, got {value}.", "temperature", value)
        if not 0 < len(prompts) * copies <= MAX_SEQUENCES:
            raise ApiError(f"A request must have between 1 and {MAX_SEQUENCES} sequences.")
        streamed = isinstance(body, GenerationBody) and bool(body.stream)
        salt = repr((model, body.cache_salt))
        sequences, tokens = [], 0
        for prompt in prompts:
            self._check_prompt(prompt, streamed)
            length = min(max_tokens or NATURAL_REPLY_TOKENS, max(1, self.max_model_len - len(prompt)))
            reason = "stop" if not max_tokens and length == NATURAL_REPLY_TOKENS else "length"
            tokens += (len(prompt) + length) * copies
            if tokens > MAX_REQUEST_TOKENS:
                raise ApiError(f"A request's sequences must not exceed {MAX_REQUEST_TOKENS} tokens in all.")
            for copy in range(copies):
                if forced_output:
                    output = np.array(forced_output[:length], np.uint64)
                else:
                    output = continuation(prompt, length, copy)
                hashes = block_hashes(np.concatenate((prompt, output)), self.config.block_size, salt)
                queued = EngineRequest(hashes, len(prompt), len(output))
                sequences.append(Sequence(queued, prompt, output.tolist(), reason))
        return Job(self._pick_engine(request), model, sequences, streamed)

    def _check_prompt(self, prompt: Tokens, streamed: bool) -> None:
        if not len(prompt):
            raise ApiError("The decoder prompt cannot be empty")
        if len(prompt) > self.max_model_len:
            message = (
                f"This model's maximum context length is {self.max_model_len} tokens. However, your prompt "
                f"contains {len(prompt)} input tokens, which exceeds this limit even without any output "
                "tokens. Please reduce the length of the input prompt."
            )
            raise _bad_parameter(message, "input_tokens", len(prompt))
        if prompt.max() >= VOCABULARY_SIZE:
            raise (LateError if streamed else ApiError)(f"Token id {prompt.max()} is out of vocabulary")

    def _pick_engine(self, request: web.Request) -> LiveEngine:
        limit = self.config.max_queued
        if limit is not None and sum(len(engine.jobs) for engine in self.engines) >= limit:
            message = (
                "The engine is currently busy and cannot accept new requests. "
                "Please try again later or on a different instance."
            )
            raise ApiError(message, status=503, kind="Service Unavailable")
        try:
            rank = int(request.headers["X-data-parallel-rank"])
        except (KeyError, ValueError):
            return min(self.engines, key=lambda engine: len(engine.jobs))
        if not 0 <= rank < len(self.engines):
            raise ApiError(f"data_parallel_rank {rank} is out of range [0, {len(self.engines)}).")
        return self.engines[rank]


BACKEND = web.AppKey("backend", Backend)

# A text, texts, token ids, or lists of token ids.
Prompts = str | list[str | int | list[int]]


def encode_prompts(prompts: Prompts) -> list[Tokens]:
    each = [prompts] if isinstance(prompts, str) or (prompts and isinstance(prompts[0], int)) else prompts
    try:
        return [tokenize(one) if isinstance(one, str) else _token_ids(one) for one in each]
    except (TypeError, ValueError, OverflowError):
        raise ApiError("A prompt must be a text or a list of non-negative token ids.", "prompt") from None


def _token_ids(ids: object) -> Tokens:
    return np.fromiter(ids, np.uint64)  # type: ignore[call-overload,no-any-return]


def _bad_parameter(message: str, name: str, value: object = None) -> ApiError:
    return ApiError(f"{message} (parameter={name}{'' if value is None else f', value={value}'})", name)
