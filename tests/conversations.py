"""Chat conversations that remember which pod took each turn."""

from tests.harness import words


class Conversation:
    def __init__(self, seed, system_tokens=300, turn_tokens=700):
        self.seed, self.turn_tokens = seed, turn_tokens
        self.messages = [{"role": "system", "content": words(system_tokens, "system")}]
        self.pods = []
        self.predicted = []

    async def turn(self, http, url, **fields):
        self.messages.append(
            {"role": "user", "content": words(self.turn_tokens, (self.seed, len(self.pods)))}
        )
        body = {"model": "m", "max_tokens": 4, "messages": self.messages} | fields
        async with http.post(url + "/v1/chat/completions", json=body) as response:
            assert response.status == 200, await response.text()
            reply = await response.read()
        self.pods.append(response.headers["X-Prefix-Router-Pod"])
        self.predicted.append(int(response.headers["X-Prefix-Router-Predicted-Tokens"]))
        self.messages.append({"role": "assistant", "content": words(4, self.seed)})
        return reply

    @property
    def remembered(self):
        """Whether the last turn went to the pod of the one before, in the knowledge that it was cached."""
        return self.pods[-1] == self.pods[-2] and self.predicted[-1] > (len(self.pods) - 1) * self.turn_tokens
