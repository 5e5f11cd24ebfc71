"""Seeded logs of chat requests: clean ones, and ones with a cache breaker planted in them."""

import json
import uuid
from datetime import datetime, timedelta
from itertools import accumulate
from random import Random

FIRST_NAMES = "Ana Bo Chidi Dana Emil Farah Goran Hana Ivo Jun Kofi Léa".split()  # noqa: SIM905


class Writer:
    """Made-up prose, in which a few words are common as in a real language."""

    def __init__(self, seed):
        self.random = random = Random(seed)
        letters = "eeettaaoinnsshrdlcumwfgypb"
        self._words = ["".join(random.choices(letters, k=random.randint(2, 8))) for _ in range(3000)]
        self._ranks = list(accumulate(1 / rank for rank in range(1, 3001)))
        self._clock = datetime(2027, 1, 2, 9)

    def text(self, fewest, most=None):
        count = self.random.randint(fewest, most or fewest)
        return " ".join(self.random.choices(self._words, cum_weights=self._ranks, k=count)) + "."

    def timestamp(self):
        self._clock += timedelta(seconds=self.random.uniform(1, 9))
        return self._clock

    def uuid(self):
        return uuid.UUID(int=self.random.getrandbits(128), version=4)

    def name(self):
        return f"{self.random.choice(FIRST_NAMES)} {self.random.choice(self._words).title()}son"

    def tools(self, count):
        def schema():
            fields = {
                self.text(1)[:-1]: {"type": "string", "description": self.text(6, 14)} for _ in range(3)
            }
            return {"type": "object", "properties": fields}

        return [
            {
                "type": "function",
                "function": {"name": f"tool_{n}", "description": self.text(20, 50), "parameters": schema()},
            }
            for n in range(count)
        ]

    def conversations(self, requests, turns, at_once=8):
        """Each request's conversation so far, and a dictionary that is that conversation's own."""
        talks = [([], {}) for _ in range(at_once)]
        for _ in range(requests):
            slot = self.random.randrange(at_once)
            history, notes = talks[slot]
            history.append(say("user", self.text(10, 90)))
            yield list(history), notes
            history.append(say("assistant", self.text(30, 160)))
            if len(history) >= 2 * turns:
                talks[slot] = [], {}


def say(role, content):
    return {"role": role, "content": content}


def body(system, turns, **fields):
    return {"model": "m", "messages": [say("system", system), *turns], **fields}


def _value_in_system(label, make, turns=None):
    def plant(writer, requests):
        opening, rest = writer.text(0, 150), writer.text(300, 900)
        for history, _ in writer.conversations(requests, turns or writer.random.choice([1, 3, 6])):
            yield body(f"{opening}\n{label}{make(writer)}\n{rest}", history)

    return plant


def reordered_tools(writer, requests):
    system, tools = writer.text(50, 300), writer.tools(writer.random.randint(6, 14))
    for history, _ in writer.conversations(requests, writer.random.choice([1, 4])):
        yield body(system, history, tools=writer.random.sample(tools, len(tools)))


def changed_tools(writer, requests):
    system, tools = writer.text(50, 300), writer.tools(14)
    for history, _ in writer.conversations(requests, 8):
        yield body(system, history, tools=[tool for tool in tools if writer.random.random() < 0.7])


def sliding_window(writer, requests):
    system, kept = writer.text(100, 400), 2 * writer.random.randint(3, 5) + 1
    for history, _ in writer.conversations(requests, 14):
        yield body(system, history[-kept:])


def cleared_replies(writer, requests):
    system = writer.text(100, 400)
    for history, _ in writer.conversations(requests, 12):
        old = [say(m["role"], "[cleared]") if m["role"] == "assistant" else m for m in history[:-7]]
        yield body(system, old + history[-7:])


def summarised_history(writer, requests):
    system = writer.text(100, 400)
    for history, _ in writer.conversations(requests, 12):
        summary = [say("user", "So far: " + writer.text(40, 80))] * (len(history) > 8)
        yield body(system, summary + history[-8:])


def working_memory(writer, requests):
    system, rules = writer.text(100, 300), writer.text(200, 600)
    for history, _ in writer.conversations(requests, 10):
        yield body(f"{system}\nWorking memory:\n{writer.text(60, 200)}\n{rules}", history)


def _retrieved(writer, requests):
    documents = [writer.text(120, 300) for _ in range(writer.random.choice([30, 200, 2000]))]
    popularity = list(accumulate(1 / rank for rank in range(1, len(documents) + 1)))
    for _ in range(requests):
        found = writer.random.choices(documents, cum_weights=popularity, k=4)
        yield "\n".join(f"[{number}] {text}" for number, text in enumerate(dict.fromkeys(found), 1))


def documents_before_instructions(writer, requests):
    instructions = writer.text(300, 600)
    for documents in _retrieved(writer, requests):
        yield body(f"{documents}\n{instructions}", [say("user", writer.text(8, 30))])


def chat(writer, requests):
    systems, tools = [writer.text(200, 700) for _ in range(3)], writer.tools(5)
    for history, notes in writer.conversations(requests, 6):
        yield body(notes.setdefault("system", writer.random.choice(systems)), history, tools=tools)


def chat_with_a_reminder(writer, requests):
    system, reminder = writer.text(400, 900), say("system", writer.text(40, 80))
    for history, _ in writer.conversations(requests, 8):
        yield body(system, [*history, reminder])


def rag_in_messages(writer, requests):
    system = writer.text(100, 300)
    for documents in _retrieved(writer, requests):
        yield body(system, [say("user", text) for text in (*documents.split("\n"), writer.text(8, 30))])


def values_at_the_end(writer, requests):
    system = writer.text(300, 900)
    for history, _ in writer.conversations(requests, 1):
        yield body(system, [say("user", f"{history[0]['content']}\n{writer.timestamp()} {writer.uuid()}")])


def rag(writer, requests):
    system = writer.text(100, 300)
    for documents in _retrieved(writer, requests):
        yield body(system, [say("user", f"{documents}\n{writer.text(8, 30)}")])


def agents_with_alike_results(writer, requests):
    """Tool results share boilerplate, but nothing that could be moved would make them share a prefix."""
    system, boilerplate = writer.text(300, 600), writer.text(50)
    talks = [[say("user", writer.text(60, 120))] for _ in range(requests // 6)]
    for _ in range(6):
        for history in talks:
            yield body(system, list(history))
            result = f"{writer.text(40, 200)} run {writer.uuid()} {boilerplate}"
            history += say("assistant", writer.text(20, 60)), say("user", result)


def unrelated(writer, requests):
    for _ in range(requests):
        yield body(writer.text(20, 200), [say("user", writer.text(20, 400))])


SYSTEM = "messages[0].content"
# Each has the end of the kind, and the start of the path, that must rank first.
PLANTED = {
    "ISO time": (_value_in_system("Now: ", lambda w: w.timestamp().isoformat()), "timestamp", SYSTEM),
    "written time": (
        _value_in_system("It is ", lambda w: f"{w.timestamp():%A, %B %d, %Y at %I:%M:%S %p}"),
        "timestamp",
        SYSTEM,
    ),
    "Unix time": (_value_in_system("", lambda w: int(w.timestamp().timestamp())), "timestamp", SYSTEM),
    "UUID": (_value_in_system("", Writer.uuid), "id", SYSTEM),
    "request id": (_value_in_system("Request ID: ", lambda w: w.random.randrange(10**5)), "id", SYSTEM),
    "user name": (_value_in_system("You are talking to ", Writer.name, turns=1), "user_name", SYSTEM),
    "reordered tools": (reordered_tools, "reordered_tools", "tools"),
    "changed tools": (changed_tools, "changed_tools", "tools"),
    "sliding window": (sliding_window, "rewritten_history", "messages[1]"),
    "cleared replies": (cleared_replies, "rewritten_history", "messages["),
    "summarised history": (summarised_history, "rewritten_history", "messages[1]"),
    "working memory": (working_memory, "changing_text", SYSTEM),
    "documents first": (documents_before_instructions, "_text", SYSTEM),
}
CLEAN = {
    "chat": chat,
    "values at the end": values_at_the_end,
    "chat with a closing reminder": chat_with_a_reminder,
    "RAG": rag,
    "RAG, a document a message": rag_in_messages,
    "agents with alike results": agents_with_alike_results,
    "unrelated": unrelated,
}


def write_log(path, bodies):
    with open(path, "w") as file:
        file.writelines(json.dumps(each) + "\n" for each in bodies)
    return str(path)
