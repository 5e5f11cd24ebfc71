"""Every reply's usage is checked here before anything is learned from it, output lengths included.

A count that the request rules out is dropped. One that is merely far from the usual is dropped or cut down,
unless an earlier reply bears it out.
"""

from typing import Final

from scorer.cache.view import PromptView
from scorer.events import Usage
from scorer.outliers import Ceiling

_MOST_TOKENS: Final = 1 << 24
_UNSURPRISING_OUTPUT: Final = 2048
_UNSURPRISING_PROMPT: Final = 8192


class UsageCheck:
    def __init__(self) -> None:
        self._outputs, self._unread_prompts = Ceiling(_UNSURPRISING_OUTPUT), Ceiling(_UNSURPRISING_PROMPT)

    def believed(self, prompt: PromptView, usage: Usage, context_limit: float) -> Usage:
        tokens, cached, output = usage.prompt_tokens, usage.cached_tokens, usage.output_tokens
        request, most = prompt.request, min(context_limit, _MOST_TOKENS)
        if not tokens or not 0 < tokens <= most:
            tokens = None
        elif not prompt.ratio:
            tokens = int(self._unread_prompts.limit(tokens))
        elif not request.plain_usage or not prompt.ratio.admits(prompt.size, prompt.tokens, tokens):
            tokens = None
        if cached is not None and not (tokens and 0 <= cached <= tokens):
            cached = None
        # A request for several choices may get `max_tokens` for each.
        if request.max_tokens and request.plain_usage:
            most = min(most, request.max_tokens + _UNSURPRISING_OUTPUT)
        output = int(self._outputs.limit(output)) if output and 0 < output <= most else None
        return Usage(tokens, cached, output)
