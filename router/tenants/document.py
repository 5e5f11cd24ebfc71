"""A YAML file as values that know their lines, so that whatever is wrong can be pointed at.

Scalars stay text until the reader says what it expects: `"5"` is as good as `5`, and a name may be `no`.
"""

import difflib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Final

import yaml

from scorer.errors import UserError

MOST_LEVELS: Final = 16
MOST_VALUES: Final = 500_000
"""With each alias counted as all that it stands for."""
_NULLS: Final = ("", "~", "null", "Null", "NULL")
_TRUTHS: Final = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_MERGE: Final = "<<"
_LONGEST_QUOTE: Final = 40


@dataclass(frozen=True, slots=True)
class Value:
    content: "str | list[Value] | dict[str, Value] | None"
    line: int
    path: str = ""
    size: int = 1

    def __bool__(self) -> bool:
        return self.content is not None

    def wrong(self, cause: str) -> UserError:
        return UserError(f"line {self.line}: {self.path or 'the file'} {cause}")

    def entries(self) -> dict[str, "Value"]:
        if not isinstance(self.content, dict | None):
            raise self.wrong("must be a mapping, as in `name: value`")
        return {name: self._child(name, value) for name, value in (self.content or {}).items()}

    def fields(self, *known: str) -> dict[str, "Value"]:
        """Every known field. One that is left out is null."""
        given = self.entries()
        for name, value in given.items():
            if name not in known:
                raise value.wrong(f"is not a known field; {suggestion(name, known)}")
        return {name: given[name] if name in given else self._child(name, None) for name in known}

    def items(self) -> list["Value"]:
        """A lone value is a list of one."""
        if isinstance(self.content, list):
            return [Value(item.content, item.line, self.path) for item in self.content]
        return [self] if self else []

    def text(self) -> str:
        if not isinstance(self.content, str):
            raise self.wrong("must be a single value")
        return self.content.strip()

    def number(self, least: float, most: float, default: float) -> float:
        if not self:
            return default
        text = self.text()
        try:
            if least <= float(text) <= most:
                return float(text)
        except ValueError:
            pass
        raise self.wrong(f"must be a number from {least:,.12g} to {most:,.12g}, not {quoted(text)}")

    def truth(self, default: bool) -> bool:
        if self and self.text().lower() not in _TRUTHS:
            raise self.wrong(f"must be true or false, not {quoted(self.text())}")
        return _TRUTHS[self.text().lower()] if self else default

    def _child(self, name: str, value: "Value | None") -> "Value":
        shown = name if name.isprintable() and 0 < len(name) <= 2 * _LONGEST_QUOTE else quoted(name)
        path = f"{self.path}.{shown}" if self.path else shown
        return Value(None, self.line, path) if value is None else Value(value.content, value.line, path)


def quoted(text: str) -> str:
    return repr(text[:_LONGEST_QUOTE])


def suggestion(name: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(name[:_LONGEST_QUOTE], known, n=1)
    return f"did you mean {close[0]}?" if close else f"choose from {', '.join(known)}"


def parse(data: bytes) -> Value:
    """Built from the parser's events, since its own trees have no limits and let a key repeat."""
    events = yaml.parse(data, yaml.CBaseLoader)
    try:
        starts = (event for event in events if isinstance(event, yaml.NodeEvent))
        documents = list(filter(None, (_Builder(events).value(start, 1) for start in starts)))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = " ".join(filter(None, (error.problem, error.context)))
        raise UserError(f"line {line}: not valid YAML: {cause}") from None
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise UserError(f"line {line}: not text in UTF-8: {error.reason}") from None
    if not documents:
        raise UserError("the file is empty; write {} to configure nothing")
    if len(documents) > 1:
        raise UserError(f"line {documents[1].line}: a second document starts here, and only one is read")
    return documents[0]


class _Builder:
    def __init__(self, events: Iterator[yaml.Event]) -> None:
        self._events = events
        self._anchors: dict[str | None, Value] = {}
        self._count = 0

    def value(self, event: yaml.NodeEvent, level: int) -> Value:
        line, before = event.start_mark.line + 1 if event.start_mark else 1, self._count
        alias = self._anchors.get(event.anchor) if isinstance(event, yaml.AliasEvent) else None
        self._count += 1 if alias is None else alias.size
        if self._count > MOST_VALUES:
            raise UserError(f"line {line}: over {MOST_VALUES:,} values, with aliases expanded")
        if level > MOST_LEVELS:
            raise UserError(f"line {line}: nested more than {MOST_LEVELS} levels deep")
        if alias is not None:
            return alias
        content: str | list[Value] | dict[str, Value] | None
        if isinstance(event, yaml.ScalarEvent):
            content = None if event.value in _NULLS and not event.style else event.value
        elif isinstance(event, yaml.SequenceStartEvent):
            content = list(self._children(level))
        elif isinstance(event, yaml.MappingStartEvent):
            content = self._mapping(self._children(level))
        else:
            raise UserError(f"line {line}: the alias {quoted(event.anchor or '')} has no anchor above it")
        value = self._anchors[event.anchor] = Value(content, line, size=self._count - before)
        return value

    def _children(self, level: int) -> Iterator[Value]:
        while isinstance(event := next(self._events), yaml.NodeEvent):
            yield self.value(event, level + 1)

    def _mapping(self, children: Iterator[Value]) -> dict[str, Value]:
        own: dict[str, Value] = {}
        for key, value in zip(children, children, strict=False):
            if not isinstance(name := key.content, str):
                raise UserError(f"line {key.line}: a name must be plain text")
            if name in own:
                raise UserError(f"line {key.line}: {quoted(name)} is already given on line {own[name].line}")
            own[name] = Value(value.content, key.line)
        if (merged := own.pop(_MERGE, None)) is not None:
            for source in Value(merged.content, merged.line, _MERGE).items():
                for name, value in source.entries().items():
                    own.setdefault(name, value)
        return own
