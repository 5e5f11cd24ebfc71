"""The official SDKs against the pod."""

import anthropic
import openai
import pytest

QUESTION = [{"role": "user", "content": " word" * 100}]


def openai_client(pod):
    return openai.AsyncOpenAI(base_url=f"{pod.url}/v1", api_key="none", max_retries=0)


async def test_a_streamed_reply_sent_back_hits_its_output_blocks(start):
    pod, _ = await start()
    async with openai_client(pod) as client:
        async with client.chat.completions.stream(model="m", messages=QUESTION) as stream:
            first = (await stream.get_final_completion()).choices[0]
        turns = [*QUESTION, {"role": "assistant", "content": first.message.content}, *QUESTION]
        second = await client.chat.completions.create(model="m", messages=turns, max_completion_tokens=3)
    assert first.finish_reason == "stop"
    assert second.usage.completion_tokens == 3
    assert second.usage.prompt_tokens_details.cached_tokens == (108 + 32 - 1) // 16 * 16


@pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's view of plain completions
async def test_lists_of_prompts_and_several_choices(start):
    pod, _ = await start()
    async with openai_client(pod) as client:
        texts = await client.completions.create(model="m", prompt=[" a b", " c"], n=2, max_tokens=5)
        ids = await client.completions.create(model="m", prompt=[[1, 2, 3], [4]], max_tokens=5)
    assert len({choice.text for choice in texts.choices}) == 4
    assert (texts.usage.prompt_tokens, texts.usage.completion_tokens) == (3, 20)
    assert (ids.usage.prompt_tokens, len(ids.choices)) == (4, 2)


async def test_messages_share_the_cache_with_chat(start):
    pod, _ = await start()
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    billing = {"type": "text", "text": "x-anthropic-billing-header: 123"}
    async with (
        anthropic.AsyncAnthropic(base_url=pod.url, api_key="none", max_retries=0) as client,
        openai_client(pod) as other,
    ):
        cold = await client.messages.create(model="m", system=system, messages=QUESTION, max_tokens=4)
        asked = {"model": "m", "system": [billing, *system], "messages": QUESTION}
        async with client.messages.stream(**asked, max_tokens=4) as stream:
            warm = await stream.get_final_message()
        count = (await client.messages.count_tokens(**asked)).input_tokens
        turns = [{"role": "system", "content": "Be brief."}, *QUESTION]
        chat = await other.chat.completions.create(model="m", messages=turns)
    assert warm.content[0].text == cold.content[0].text
    assert (cold.usage.cache_creation_input_tokens, cold.usage.cache_read_input_tokens) == (112, 0)
    assert (warm.usage.cache_creation_input_tokens, warm.usage.cache_read_input_tokens) == (0, 112)
    assert warm.usage.input_tokens + 112 == count == chat.usage.prompt_tokens
    assert chat.usage.prompt_tokens_details.cached_tokens == 112


async def test_stored_responses_can_be_continued_fetched_and_cancelled(start):
    pod, _ = await start(store_responses=True)
    async with openai_client(pod) as client:
        async with client.responses.stream(model="m", input=QUESTION) as stream:
            first = await stream.get_final_response()
        second = await client.responses.create(model="m", input="Go on.", previous_response_id=first.id)
        assert second.usage.input_tokens_details.cached_tokens == 128
        assert (await client.responses.retrieve(first.id)).output_text == first.output_text
        with pytest.raises(openai.BadRequestError):
            await client.responses.cancel(first.id)

        pod.engines[0].time_scale = 1e4
        slow = await client.responses.create(model="m", input="Think.", background=True)
        assert (await client.responses.cancel(slow.id)).status == "cancelled"
        assert pod.engines[0].aborted == 1


async def test_responses_are_not_stored_by_default(start):
    pod, _ = await start()
    async with openai_client(pod) as client:
        first = await client.responses.create(model="m", input="Hello.")
        with pytest.raises(openai.NotFoundError):
            await client.responses.retrieve(first.id)


async def test_embeddings_in_either_encoding(start):
    pod, _ = await start()
    async with openai_client(pod) as client:
        packed = await client.embeddings.create(model="m", input=[" a b", " c"])
        plain = await client.embeddings.create(model="m", input=" a b", encoding_format="float")
    assert packed.data[0].embedding == plain.data[0].embedding != packed.data[1].embedding
    assert packed.usage.prompt_tokens == 3
