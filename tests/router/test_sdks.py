import anthropic
import openai
import pytest

from tests.harness import rig, words

SYSTEM = words(600, "system")


async def chat(url, stream):
    async with openai.AsyncOpenAI(base_url=url + "/v1", api_key="k") as client:
        messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": "Hello"}]
        options = {"stream_options": {"include_usage": True}} if stream else {}
        reply = await client.chat.completions.create(model="m", messages=messages, stream=stream, **options)
        last = [chunk async for chunk in reply][-1] if stream else reply
        return last.usage.prompt_tokens_details.cached_tokens


async def completion(url, stream):
    async with openai.AsyncOpenAI(base_url=url + "/v1", api_key="k") as client:
        options = {"stream_options": {"include_usage": True}} if stream else {}
        reply = await client.completions.create(model="m", prompt=SYSTEM + " hi", stream=stream, **options)
        last = [chunk async for chunk in reply][-1] if stream else reply
        return last.usage.prompt_tokens_details.cached_tokens


async def response(url, stream):
    async with openai.AsyncOpenAI(base_url=url + "/v1", api_key="k") as client:
        reply = await client.responses.create(model="m", instructions=SYSTEM, input="Hello", stream=stream)
        last = [event async for event in reply][-1].response if stream else reply
        return last.usage.input_tokens_details.cached_tokens


async def message(url, stream):
    async with anthropic.AsyncAnthropic(base_url=url, api_key="k") as client:
        request = {"model": "m", "max_tokens": 8, "system": SYSTEM}
        request["messages"] = [{"role": "user", "content": "Hello"}]
        if not stream:
            return (await client.messages.create(**request)).usage.cache_read_input_tokens
        async with client.messages.stream(**request) as events:
            return (await events.get_final_message()).usage.cache_read_input_tokens


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the SDK's, for /v1/completions
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("call", [chat, completion, response, message])
async def test_a_repeated_prompt_hits_the_cache_as_predicted(call, stream):
    async with rig(3) as router:
        assert await call(router.url, stream) == 0
        cached = await call(router.url, stream)
        assert cached > 580
        assert await router.metric("requests_total", outcome="ok") == 2
        assert await router.metric("pod_reported_cached_tokens_total") == cached
        assert await router.metric("pod_predicted_cached_tokens_total") == cached
        assert await router.metric("pod_requests_in_flight") == 0
