"""The kinds of number that trace files hold."""

from typing import Annotated

from msgspec import Meta

# The upper bounds also keep out NaN and infinity.
Time = Annotated[float, Meta(ge=-1e15, le=1e15)]
PromptTokens = Annotated[int, Meta(ge=1)]
OutputTokens = Annotated[int, Meta(ge=0)]
BlockTokens = Annotated[int, Meta(ge=1, le=65_536)]
