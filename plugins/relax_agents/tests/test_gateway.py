import asyncio
import base64
import gc
import io
import json
import threading

import aiohttp
import psutil
import pytest
from PIL import Image
from relax_agents.forest import Turn
from relax_agents.session import Session

from relax_core import UserError
from relax_core.testing.tiny_media import write_tiny_media_model

openai, anthropic = pytest.importorskip("openai"), pytest.importorskip("anthropic")

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}}
SCRIPT = [
    '<think>Twice.</think>Wait. <tool_call>{"name":"f","arguments":{"n":1}}</tool_call>\n'
    '<tool_call>{"name":"f","arguments":{"n":2}}</tool_call>',
    '<tool_call>{"arguments":  {"n":3},"name":"f"}</tool_call>',
    "<think>Sum.</think>It is six, é.",
]
HELLO = [{"role": "user", "content": "Go."}]


def openai_client(session):
    return openai.OpenAI(base_url=f"{session.base_url}/v1", api_key=session.key, max_retries=0)


def anthropic_client(session):
    return anthropic.Anthropic(base_url=session.base_url, api_key=session.key, max_retries=0)


def by_chat(session, streams):
    history = [{"role": "developer", "content": "Count."}, *HELLO]
    settings = {"model": "m", "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]}
    with openai_client(session) as client:
        while True:
            if streams:
                options = {"stream_options": {"include_usage": True}}
                with client.chat.completions.stream(messages=history, **settings, **options) as stream:
                    answer = stream.get_final_completion()
            else:
                answer = client.chat.completions.create(messages=history, **settings)
            openai.types.chat.ChatCompletion.model_validate(answer.to_dict())
            assert (answer.model, answer.usage.total_tokens) == ("m", session.forest.turns[-1].length)
            history.append(reply := answer.choices[0].message)
            if answer.choices[0].finish_reason != "tool_calls":
                return reply.reasoning_content, reply.content
            for call in reply.tool_calls:
                result = f"got {json.loads(call.function.arguments)['n']}"
                history.append({"role": "tool", "tool_call_id": call.id, "content": result})


def by_responses(session, streams):
    history = list(HELLO)
    tools = [{"type": "function", "name": "f", "parameters": SCHEMA, "strict": False}]
    settings = {"model": "m", "instructions": "Count.", "tools": tools}
    with openai_client(session) as client:
        while True:
            if streams:
                with client.responses.stream(input=history, **settings) as stream:
                    deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
                    answer = stream.get_final_response()
                assert "".join(deltas) == answer.output_text
            else:
                answer = client.responses.create(input=history, **settings)
                openai.types.responses.Response.model_validate(answer.to_dict())
            history += answer.output
            if not (calls := [item for item in answer.output if item.type == "function_call"]):
                return answer.output[0].summary[0].text, answer.output_text
            for call in calls:
                result = f"got {json.loads(call.arguments)['n']}"
                history.append({"type": "function_call_output", "call_id": call.call_id, "output": result})


def by_messages(session, streams):
    history = list(HELLO)
    settings = {"model": "m", "max_tokens": 200, "system": "Count.", "tools": [{"name": "f", "input_schema": SCHEMA}]}
    with anthropic_client(session) as client:
        while True:
            if streams:
                with client.messages.stream(messages=history, **settings) as stream:
                    answer = stream.get_final_message()
            else:
                answer = client.messages.create(messages=history, **settings)
                anthropic.types.Message.model_validate(answer.to_dict())
            history.append({"role": "assistant", "content": answer.content})
            if answer.stop_reason != "tool_use":
                return answer.content[0].thinking, answer.content[1].text
            calls = [block for block in answer.content if block.type == "tool_use"]
            results = [{"type": "tool_result", "tool_use_id": c.id, "content": f"got {c.input['n']}"} for c in calls]
            history.append({"role": "user", "content": results})


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("converse", [by_chat, by_responses, by_messages])
def test_an_official_client_finishes_a_conversation_with_tools(driven, assert_faithful, converse, streams):
    def agent(session):
        assert converse(session, streams) == ("Sum.", "It is six, é.")

    episode, stage = driven(agent, SCRIPT)
    (sample,) = episode.samples
    assert stage.job.model.tokenizer.decode(sample.ids[sample.trained]) == "<|im_end|>".join([*SCRIPT, ""])
    said = [message["content"] for message in episode.messages if message["role"] != "assistant"]
    assert said == ["Count.", "Go.", "got 1", "got 2", "got 3"]
    assert_faithful(episode, stage.engine.log)


def test_each_api_gives_the_model_the_same_image(driven, tmp_path):
    Image.new("RGB", (16, 16), "red").save(file := io.BytesIO(), "PNG")
    data = base64.b64encode(file.getvalue()).decode()
    url = f"data:image/png;base64,{data}"

    def sending(part):
        return [{"role": "user", "content": [part]}]

    def agent(session):
        client = openai_client(session)
        client.chat.completions.create(model="m", messages=sending({"type": "image_url", "image_url": {"url": url}}))
        client.responses.create(model="m", input=sending({"type": "input_image", "image_url": url}))
        block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
        anthropic_client(session).messages.create(model="m", max_tokens=9, messages=sending(block))
        (tmp_path / "own.png").write_bytes(file.getvalue())
        for other in (f"{tmp_path}/own.png", f"{session.base_url}/own.png", "data:image/png;base64,AAAA"):
            with pytest.raises(openai.BadRequestError):
                client.responses.create(model="m", input=sending({"type": "input_image", "image_url": other}))

    episode, _ = driven(agent, ["red"], "agent.images=true", model=write_tiny_media_model(tmp_path))
    assert len(episode.samples) == 3
    assert len({sample.media[0][1].digest for sample in episode.samples}) == 1


def test_what_cannot_be_honoured_gets_the_apis_own_error(driven):
    long = [{"role": "user", "content": "x" * 300}]

    def agent(session):
        client, other = openai_client(session), anthropic_client(session)
        for settings, code in [
            ({"n": 2}, "unsupported_parameter"),
            ({"tool_choice": "required"}, "unsupported_parameter"),
            ({"response_format": {"type": "json_object"}}, "unsupported_parameter"),
            ({"messages": long}, "context_length_exceeded"),
            ({"messages": [{"role": "user", "content": "x" * 5_000_000}]}, "context_length_exceeded"),
            ({"messages": [*HELLO, {"role": "assistant", "content": "So"}]}, "invalid_request"),
            ({"messages": [1]}, "invalid_request"),
            ({"messages": []}, "invalid_request"),
            ({"max_tokens": 0}, "invalid_request"),
            ({"extra_body": {"chat_template_kwargs": {"chat_template": "x"}}}, "invalid_request"),
        ]:
            with pytest.raises(openai.BadRequestError) as caught:
                client.chat.completions.create(**{"model": "m", "messages": HELLO} | settings)
            assert (caught.value.code, caught.value.type) == (code, "invalid_request_error")
        with pytest.raises(openai.BadRequestError, match="previous_response_id"):
            client.responses.create(model="m", input="a", previous_response_id="resp_1")
        with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as caught:
            other.messages.create(model="m", max_tokens=9, messages=long)
        assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "invalid_request_error")

        answer = other.messages.create(model="m", max_tokens=20, messages=HELLO, stop_sequences=["ef", "cd"])
        assert (answer.content[0].text, answer.stop_reason, answer.stop_sequence) == ("ab", "stop_sequence", "cd")

    episode, stage = driven(agent, ["abcdef"], "agent.max_context=200")
    assert (episode.stop, stage.job.model.tokenizer.decode(episode.completion.ids)) == ("stop", "abcd")


async def post(session, key=None, *, client=None, **options):
    options = options if "data" in options else {"json": {"messages": HELLO}} | options
    headers = {"Authorization": f"Bearer {session.key if key is None else key}"}
    async with (
        client or aiohttp.ClientSession() as client,
        client.post(f"{session.base_url}/chat/completions", headers=headers, **options) as response,
    ):
        return response.status, await response.json()


def test_oversized_bodies_and_the_keys_of_other_rollouts_are_refused(driven):
    keys = []

    async def endless():
        for _ in range(20):
            yield b" " * 100_000

    async def agent(session):
        for key in ["", "wrong", *keys]:
            status, answer = await post(session, key)
            assert (status, answer["error"]["code"]) == (401, "invalid_api_key")
        keys.append(session.key)
        for body in (io.BytesIO(b" " * 2_000_000), endless()):
            status, answer = await post(session, data=body)
            assert (status, answer["error"]["code"]) == (413, "request_too_large")
        for body in (b"{", b"[]", b"[" * 500_000, b'{"messages": [{"role": "user", "content": "\\ud800"}]}'):
            assert (await post(session, data=body))[0] == 400
        assert (await post(session))[0] == 200

    episodes, _ = driven(agent, ["x"], "agent.concurrency=1", "agent.gateway.max_body_mib=1", members=2)
    assert [episode.metrics["episode/turns"] for episode in episodes] == [1, 1]


@pytest.mark.skipif(not psutil.LINUX, reason="Only Linux has more than one loopback address")
def test_only_allowed_addresses_may_call_or_be_listened_on(driven):
    async def agent(session):
        stranger = aiohttp.ClientSession(connector=aiohttp.TCPConnector(local_addr=("127.0.0.2", 0)))
        assert (await post(session, client=stranger))[0] == 403
        assert (await post(session))[0] == 200

    driven(agent, ["x"], "agent.gateway.allow=[127.0.0.1]")
    with pytest.raises(UserError, match=r"127\.0\.0\.2 is not in agent\.gateway\.allow"):
        driven(agent, ["x"], "agent.gateway.allow=[127.0.0.1]", "agent.gateway.host=127.0.0.2")


@pytest.mark.slow
def test_concurrent_conversations_stay_apart_and_leave_nothing_behind(driven):
    async def agent(session):
        history = [{"role": "user", "content": f"#{session.order.member}#"}]
        for _ in range(2):
            reply = (await post(session, json={"messages": history}))[1]["choices"][0]["message"]
            history += [reply, *HELLO]

    def living():
        gc.collect()
        return sum(type(each) in (Session, Turn) for each in gc.get_objects())

    threads, before = set(threading.enumerate()), living()
    episodes, stage = driven(agent, lambda prompt: prompt.split("#")[1], "agent.concurrency=100", members=100)
    assert [(episode.text, len(episode.samples)) for episode in episodes] == [(str(n), 1) for n in range(100)]
    assert [thread.name for thread in set(threading.enumerate()) - threads] == ["agents"]
    stage.player.play([])  # Lets the loop finish what it has begun.
    assert living() <= before


def test_a_reply_that_its_caller_gave_up_on_is_not_trained(driven):
    async def agent(session):
        if session.order.member:
            await asyncio.sleep(0.4)  # A deterministic run holds the other's request until this one asks.
        else:
            with pytest.raises(TimeoutError):
                await post(session, timeout=aiohttp.ClientTimeout(0.1))
        await post(session)

    episodes, _ = driven(agent, ["x"], members=2)
    assert [len(episode.samples) for episode in episodes] == [1, 1]
