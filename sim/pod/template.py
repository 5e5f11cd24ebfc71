"""The chat template. The three chat APIs share it, so one conversation has one prompt in any of them."""

from collections.abc import Iterable
from typing import Any

import msgspec
from xxhash import xxh3_64_intdigest

Message = dict[str, Any]

# A 336-pixel image in 14-pixel patches. Audio, video and files weigh the same.
MEDIA_TOKENS = 576
_MEDIA = {"image", "image_url", "input_image", "input_audio", "audio_url", "video_url", "file", "input_file"}
# Control characters are tokens of their own, so they serve as special tokens.
_START, _BODY, _END = "\x01", "\x02", "\x03"


def render_chat(messages: Iterable[Message], tools: list[Message] | None, add_reply: bool = True) -> str:
    """Tools follow the opening system message, as in Qwen's template."""
    turns = [(str(message.get("role", message.get("type"))), _message(message)) for message in messages]
    if tools:
        place = int(bool(turns) and turns[0][0] == "system")
        turns.insert(place, ("tools", "\n".join(map(_json, tools))))
    text = "".join(f"{_START}{role}{_BODY}{body}{_END}" for role, body in turns)
    return f"{text}{_START}assistant{_BODY}" if add_reply else text


def _message(message: Message) -> str:
    if "role" not in message:  # a Responses item, such as a function call or its output
        return _content([message.get(key) for key in ("name", "arguments", "output", "content")])
    calls = message.get("tool_calls")
    return _content(message.get("content")) + (_json(calls) if calls else "")


def _content(content: Any) -> str:
    match content:
        case str():
            return content
        case None:
            return ""
        case list():
            return "\n".join(filter(None, map(_content, content)))
        case {"text": str(text)}:
            # vLLM drops this block, which Claude Code changes on every request.
            return "" if text.startswith("x-anthropic-billing-header") else text
        case {"type": "tool_result"}:
            return _content(content.get("content"))
        case {"type": str(kind)} if kind in _MEDIA:
            # Each digit is a token.
            return (str(xxh3_64_intdigest(_json(content).encode())) * MEDIA_TOKENS)[:MEDIA_TOKENS]
        case _:
            return _json(content)


def _json(value: Any) -> str:
    if isinstance(value, dict):
        value = {key: item for key, item in value.items() if key != "cache_control"}
    return msgspec.json.encode(value).decode()
