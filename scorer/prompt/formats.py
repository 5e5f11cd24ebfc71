"""A request body as the engine would see it: the bytes that decide a cache hit, and nothing else.

Whatever a chat template renders is kept, in the template's order: options, the system prompt, tools,
then messages.
JSON spacing, escapes, the order of envelope keys and sampling options are not. A conversation's next
turn extends the bytes of the last one.
"""

import re
from array import array
from enum import StrEnum
from operator import attrgetter
from typing import Any, Final, TypeVar

import msgspec
from msgspec import Raw, Struct
from xxhash import xxh3_64_hexdigest

from scorer.prompt.chain import TOKEN_IDS, WITH_MEDIA, Chain, cut

# A medium stands in the prompt as its digest, repeated to about a thousand tokens' worth of bytes.
_MEDIA_REPEATS: Final = 250
_MEDIA_PARTS: Final = frozenset(
    {"image_url", "input_image", "image", "image_embeds", "image_pil", "video_url", "document"}
    | {"audio_url", "input_audio", "audio_embeds", "video_embeds", "prompt_embeds", "file", "input_file"}
)
_TEXT_PARTS: Final = frozenset({"text", "input_text", "output_text"})
_BILLING_BLOCK: Final = "x-anthropic-billing-header"
_MODEL_FIELD: Final = re.compile(rb'"model"\s*:\s*"([ !#-\[\]-~]{1,256})"')

MAX_VALUES: Final = 2_000_000
"""The most JSON values read from one body, counted by its commas and opening brackets."""
MAX_PIECES: Final = 100_000
"""The most messages, parts, tools and tool calls."""
MAX_MEDIA: Final = 4_096
_INT32: Final = 1 << 31
_URGENCY_OF_TIER: Final = {b'"flex"': -1, b'"priority"': 1, b'"fast"': 1}
_LONGEST_NAME: Final = 1024
"""Of a model or an id. These outlive the body, so they are cut short."""
_ABSENT: Final = Raw()
_NULL: Final = Raw(b"null")
_HOST_FIELD: Final = re.compile(
    r'_transfer_params"\s*:(?!\s*null)|"bootstrap_(?:host|port|room|pair_key)"\s*:(?!\s*null)'
)
_T = TypeVar("_T")


class Api(StrEnum):
    CHAT = "chat"
    COMPLETIONS = "completions"
    RESPONSES = "responses"
    MESSAGES = "messages"
    OTHER = "other"
    """Embeddings, scoring and tokenizing: routed by model and load."""


class Prompt(Struct, frozen=True, gc=False):
    model: str | None = None
    chain: Chain | None = None
    text: bytes = b""
    stream: bool = False
    max_tokens: int | None = None
    previous_response_id: str | None = None
    plain_usage: bool = False
    """Whether the reply's usage will describe this chain and one cache look-up for it."""
    readable: bool = True
    request_id: bytes = b""
    """The start of the body's own `request_id`, as JSON."""
    names_hosts: bool = False
    """Whether it has fields that tell an engine where to send or fetch cache."""
    urgency: int = 0
    """From `priority` or else `service_tier`. Higher is more urgent."""


class _Message(Struct, gc=False):
    """A chat message, an Anthropic message or a Responses item."""

    role: str | None = None
    type: str | None = None
    content: str | list[Any] | None = None
    name: Any = None
    reasoning: Any = None
    reasoning_content: Any = None
    summary: Any = None
    tool_calls: Any = None
    function_call: Any = None
    arguments: Any = None
    tool_call_id: Any = None
    call_id: Any = None
    output: Any = None


class _Transfer(Struct, gc=False):
    kv_transfer_params: Raw = _ABSENT
    ec_transfer_params: Raw = _ABSENT
    bootstrap_host: Raw = _ABSENT
    bootstrap_port: Raw = _ABSENT
    bootstrap_room: Raw = _ABSENT
    bootstrap_pair_key: Raw = _ABSENT
    vllm_xargs: "_Transfer | None" = None
    sampling_params: "_Transfer | None" = None
    extra_args: "_Transfer | None" = None


class _Envelope(_Transfer, gc=False):
    model: str | None = None
    request_id: Raw = _ABSENT


class _Generation(_Envelope, gc=False):
    cache_salt: str | None = None
    stream: bool | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    max_output_tokens: int | None = None
    previous_response_id: str | None = None
    n: int | None = None
    prompt_logprobs: int | None = None
    truncate_prompt_tokens: int | None = None
    priority: Raw = _ABSENT
    service_tier: Raw = _ABSENT


class _Completion(_Generation, gc=False):
    prompt: str | list[int | str | list[int]] = ""
    echo: bool | None = None


class _Conversation(_Generation, gc=False):
    messages: list[_Message] = []
    input: str | list[_Message] | None = None
    system: str | list[Any] | None = None
    instructions: str | None = None
    tools: list[Any] | None = None
    documents: Any = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    media_io_kwargs: dict[str, Any] | None = None
    reasoning_effort: Any = None
    reasoning: Any = None
    output_config: Any = None
    thinking: Any = None
    add_special_tokens: bool | None = None


_read_envelope: Final = msgspec.json.Decoder(_Envelope).decode
_read_completion: Final = msgspec.json.Decoder(_Completion, strict=False).decode
_read_conversation: Final = msgspec.json.Decoder(_Conversation, strict=False).decode
_transfer_fields: Final = attrgetter(*_Transfer.__struct_fields__)
_json: Final = msgspec.json.Encoder().encode
_sorted_json: Final = msgspec.json.Encoder(order="sorted").encode


def read_prompt(api: Api, body: bytes) -> Prompt:
    """Never raises: the engine has the last word on a body that cannot be read here."""
    try:
        if api is Api.OTHER:
            return _prompt_of(_read_envelope(body))
        if has_too_many_values(body):
            raise ValueError("too many values")
        if api is Api.COMPLETIONS:
            return _from_completion(_read_completion(body))
        return _from_conversation(_read_conversation(body), anthropic=api is Api.MESSAGES)
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError, MemoryError):
        named = _MODEL_FIELD.search(body)
        return Prompt(
            named[1].decode() if named else None,
            readable=False,
            request_id=b"?" if b'"request_id"' in body else b"",
            names_hosts=_may_name_hosts(body),
        )


def has_too_many_values(body: bytes) -> bool:
    return len(body) > MAX_VALUES and sum(map(body.count, b"[{,")) > MAX_VALUES


def urgency_of(priority: bytes) -> int | None:
    """vLLM's priority is an int32 in which lower goes first. None if this is not one."""
    try:
        number = float(priority.strip(b'"'))
    except ValueError:
        return None
    return -int(number) if number.is_integer() and -_INT32 <= number < _INT32 else None


def api_of(messages: bool, system: bool, prompt: bool, input: bool) -> Api:
    """For a body whose route is not known, by which of these fields it has."""
    if messages:
        return Api.MESSAGES if system else Api.CHAT
    return Api.COMPLETIONS if prompt else Api.RESPONSES if input else Api.OTHER


def _names_hosts(fields: _Transfer) -> bool:
    for each in filter(None, _transfer_fields(fields)):
        if each != _NULL if isinstance(each, Raw) else _names_hosts(each):
            return True
    return False


def _may_name_hosts(body: bytes) -> bool:
    """An engine may read what we cannot: its parser also takes UTF-16, NaN and lone surrogates."""
    text = body.replace(b"\0", b"").replace(b'\\"', b"\\'").decode("unicode_escape", "ignore")
    return ("_transfer_params" in text or "bootstrap_" in text) and _HOST_FIELD.search(text) is not None


def _prompt_of(request: _Envelope, **details: Any) -> Prompt:
    own_id = bytes(memoryview(request.request_id)[:_LONGEST_NAME]) if request.request_id else b""
    return Prompt(
        (request.model or "")[:_LONGEST_NAME] or None,
        request_id=b"" if own_id == b"null" else own_id,
        names_hosts=_names_hosts(request),
        **details,
    )


def _prompt(
    request: _Generation, text: bytes, kind: int | None, plain: bool, reply: tuple[int, int] | None = None
) -> Prompt:
    stored = request.previous_response_id
    unusual = (request.n or 1) > 1 or request.prompt_logprobs is not None or request.truncate_prompt_tokens
    limit = request.max_completion_tokens or request.max_output_tokens or request.max_tokens
    return _prompt_of(
        request,
        # A stored response's text is the start of this prompt, and only its pod knows it.
        chain=None if stored else cut(text, request.model or "", request.cache_salt, kind=kind, reply=reply),
        text=text,
        stream=bool(request.stream),
        max_tokens=limit if limit and 0 < limit < _INT32 else None,
        previous_response_id=stored and stored[:_LONGEST_NAME],
        plain_usage=plain and not unusual and not stored,
        urgency=_urgency(request) if request.priority or request.service_tier else 0,
    )


def _urgency(request: _Generation) -> int:
    return urgency_of(bytes(request.priority)) or _URGENCY_OF_TIER.get(bytes(request.service_tier), 0)


def _from_completion(request: _Completion) -> Prompt:
    prompt: Any = request.prompt
    plain = not request.echo
    if prompt and isinstance(prompt, list) and not isinstance(prompt[0], int):
        # A batch goes to one pod, and its first prompt chooses which.
        plain = plain and len(prompt) == 1
        prompt = prompt[0]
    if isinstance(prompt, str):
        return _prompt(request, prompt.encode(), None, plain)
    return _prompt(request, array("I", prompt).tobytes(), TOKEN_IDS, plain)


def _from_conversation(request: _Conversation, anthropic: bool) -> Prompt:
    page = _Page()
    pieces = page.pieces
    options = (
        request.chat_template,
        request.chat_template_kwargs or None,
        request.mm_processor_kwargs or None,
        request.media_io_kwargs or None,
        _effort(request),
        request.add_special_tokens or None,
    )
    if any(options):
        pieces.append(xxh3_64_hexdigest(_sorted_json(options)))
    turns = request.input or request.messages
    if isinstance(turns, str):
        turns = [_Message("user", content=turns)]
    if system := request.system or request.instructions:
        # vLLM looks for the billing block in a list; a plain string only loses its first line.
        page.add([_Message("system", content=system)], drop_billing=isinstance(system, list))
    elif turns and turns[0].role in ("system", "developer") and (request.tools or request.documents):
        page.add(turns[:1], anthropic)
        turns = turns[1:]
    # Most templates put tools after the system prompt.
    if request.tools:
        pieces.extend(map(_call_or_tool, page.counted(request.tools)))
    if request.documents:
        pieces.append(_json(request.documents).decode())
    page.add(turns, anthropic)

    # Piece by piece: joined first, one emoji would widen the whole text to four bytes a character.
    encoded = list(map(str.encode, pieces))
    text, reply = b"".join(encoded), None
    if page.reply_start:
        end = len(text) - sum(map(len, encoded[page.reply_end :]))
        reply = (end - sum(map(len, encoded[page.reply_start : page.reply_end])), end)
    return _prompt(request, text, WITH_MEDIA if page.media else None, True, reply)


def _effort(request: _Conversation) -> object:
    """Each API has its own way to ask for what templates call `reasoning_effort`."""
    if isinstance(request.thinking, dict) and request.thinking.get("type") == "disabled":
        return "none"
    options = request.reasoning or request.output_config
    return request.reasoning_effort or (options.get("effort") if isinstance(options, dict) else None)


def _call_or_tool(tool: dict[str, Any]) -> str:
    """The engine rebuilds a tool's outer keys in its own order, but renders its schema as written."""
    tool = tool.get("function") or tool
    outer = [(key, value) for key, value in tool.items() if value is not None and key != "cache_control"]
    return _json(dict(sorted(outer))).decode()


class _Page:
    """The text of a conversation, in pieces, and which of them are the last assistant reply."""

    __slots__ = ("items", "media", "pieces", "reply_end", "reply_start")

    def __init__(self) -> None:
        self.pieces: list[str] = []
        self.items = self.media = self.reply_start = self.reply_end = 0

    def counted(self, items: list[_T]) -> list[_T]:
        self.items += len(items)
        if self.items > MAX_PIECES:
            raise ValueError("too many messages, parts or tools")
        return items

    def add(self, messages: list[_Message], drop_billing: bool) -> None:
        pieces = self.pieces
        for message in self.counted(messages):
            start = len(pieces)
            role, content = message.role, message.content
            # About as many bytes as a template spends tokens on a turn's frame.
            pieces.append(f"\x00\n<|{role or message.type}|>\n")
            if role == "system" and content:
                content = _without_billing(content, drop_billing)
            if type(content) is str:
                pieces.append(content)
            elif content:
                self._add_parts(content)
            if role != "user" or message.name:
                self._add_details(message)
                if role == "assistant" or not (role or (message.type or "").endswith("_output")):
                    if start != self.reply_end:
                        self.reply_start = start
                    self.reply_end = len(pieces)

    def _add_details(self, message: _Message) -> None:
        for detail in (
            message.name,
            message.reasoning or message.reasoning_content or message.summary,
            message.tool_call_id or message.call_id,
            message.arguments,
            message.output,
        ):
            if detail:
                self.pieces.append("\x01")
                if isinstance(detail, list):
                    self._add_parts(detail)
                else:
                    self.pieces.append(detail if isinstance(detail, str) else _json(detail).decode())
        if message.tool_calls:
            self.pieces.extend(map(_call_or_tool, self.counted(message.tool_calls)))
        if message.function_call:
            self.pieces.append(_call_or_tool(message.function_call))

    def _add_parts(self, parts: Any) -> None:
        pieces = self.pieces
        separator = ""
        for part in self.counted(parts):
            kind = "text" if isinstance(part, str) else part.get("type") or _untyped(part)
            if kind in _TEXT_PARTS:
                if text := part if isinstance(part, str) else part.get("text"):
                    pieces += separator, text
                    separator = "\n"
            elif kind == "tool_result":
                result = part.get("content") or []
                pieces.append(f"\x01{part.get('tool_use_id')}\x01")
                if isinstance(result, str):
                    pieces.append(result)
                else:
                    self._add_parts(result)
            elif kind == "tool_use":
                call = {"id": part.get("id"), "name": part.get("name"), "arguments": part.get("input")}
                pieces.append(_json(call).decode())
            elif kind == "thinking":
                pieces.append(part.get("thinking") or "")
            elif kind in _MEDIA_PARTS:
                self.media += 1
                if self.media > MAX_MEDIA:
                    raise ValueError("too many media parts")
                part.pop("cache_control", None)
                pieces.append(xxh3_64_hexdigest(_sorted_json(part)) * _MEDIA_REPEATS)
            elif kind != "redacted_thinking":
                pieces.append(_call_or_tool(part))


def _untyped(part: dict[str, Any]) -> str:
    return "text" if "text" in part else "image_url"


def _without_billing(content: str | list[Any], whole_block: bool) -> str | list[Any]:
    """Claude Code opens its system prompt with a line that changes on every request, and vLLM drops it.

    /v1/messages drops the whole block and joins the others with nothing between; chat drops one line.
    """
    if isinstance(content, str) and not content.startswith(_BILLING_BLOCK):
        return content
    kept = []
    for part in [content] if isinstance(content, str) else content[: MAX_PIECES + 1]:
        text = part if isinstance(part, str) else part.get("text")
        if isinstance(text, str) and text.startswith(_BILLING_BLOCK):
            text = "" if whole_block else text.partition("\n")[2]
        kept.append(part if text is None else text)
    return "".join(kept) if whole_block and all(isinstance(text, str) for text in kept) else kept
