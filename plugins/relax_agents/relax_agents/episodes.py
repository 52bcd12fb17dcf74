"""Plays a session in its environment, and turns whatever happens into an episode."""

import asyncio
from statistics import fmean
from typing import Any

import numpy as np

from relax_agents.environments import Context, Environment, Outcome
from relax_agents.forest import Turn, flatten
from relax_agents.session import Session
from relax_core import RunError, UserError
from relax_core.data.conversation import Message
from relax_core.errors import describe
from relax_core.interfaces.agent import Episode
from relax_core.interfaces.engine import Completion

STOPS = ("stop", "length", "turns", "tokens", "time", "error")


async def play(session: Session, environment: Environment, limit_reward: float | None) -> Episode:
    work = asyncio.ensure_future(environment.play(session))
    session.clock.start(work.cancel)
    try:
        outcome = await work
    except asyncio.CancelledError:
        if not session.clock.has_expired:
            raise
        return _failed(session, "time", f"The agent took more than agent.timeout={session.rules.seconds:g} seconds.")
    except (UserError, RunError):
        raise
    except Exception as error:
        return _failed(session, "error", describe(error))
    finally:
        session.clock.stop()
        if session.fault:
            raise session.fault
    if not session.forest.turns:
        why = "The agent got no reply from the model."
        why += f" Its prompt and tools fill agent.max_context={session.rules.context}." if session.limit else ""
        return _failed(session, session.limit or "error", why)
    return _finished(session, outcome, limit_reward)


def _finished(session: Session, outcome: Outcome, limit_reward: float | None) -> Episode:
    forest = session.forest
    if not (contexts := outcome.contexts):
        tips = forest.tips(forest.turns)
        names = [None] if len(tips) == 1 else map(str, range(len(tips)))
        contexts = [Context(name, tip, outcome.reward, outcome.metadata) for name, tip in zip(names, tips, strict=True)]
    tips = forest.tips(context.end for context in contexts)
    samples, turns = flatten(tips)
    last = tips[-1]
    stop = session.limit or ("length" if outcome.is_truncated else "stop")

    reward = outcome.reward
    if reward is None and (rewards := [context.reward for context in contexts if context.reward is not None]):
        reward = fmean(rewards)
    if reward is None and session.limit:
        reward = limit_reward
    number = {turn: index for index, turn in enumerate(turns)}
    conversations = [
        {"name": c.name, "turns": [number[turn] for turn in c.end.path()], "reward": c.reward, "metadata": c.metadata}
        for c in contexts
    ]
    return Episode(
        samples,
        _joined(turns, stop),
        stop,
        text=last.message["content"] if "tool_calls" in last.message else session.rules.framing.answer(last.completion),
        text_ids=last.completion.ids.tolist(),
        reward=reward,
        details=outcome.details,
        metrics=_metrics(session, stop, len(samples)),
        notes={"conversations": conversations, "turn_tokens": [len(turn.completion.ids) for turn in turns]},
        messages=list(map(_without_media, last.messages())),
    )


def _failed(session: Session, stop: str, error: str) -> Episode:
    turns = session.forest.turns
    messages = list(map(_without_media, turns[-1].messages())) if turns else []
    error = error.encode(errors="replace").decode()
    return Episode([], _joined(turns, stop), stop, error=error, metrics=_metrics(session, stop, 0), messages=messages)


def _joined(turns: list[Turn], stop: str) -> Completion:
    def join(name: str, dtype: type) -> Any:
        return np.concatenate([np.zeros(0, dtype), *(getattr(turn.completion, name) for turn in turns)])

    arrays = join("ids", np.int32), join("logprobs", np.float32), join("versions", np.int32)
    return Completion(*arrays, "stop" if stop == "stop" else "length")


def _metrics(session: Session, stop: str, branches: int) -> dict[str, float]:
    turns = session.forest.turns
    return {f"stop/{name}": float(name == stop) for name in STOPS} | {
        "episode/turns": len(turns),
        "episode/branches": branches,
        "episode/tool_calls": sum(len(turn.message.get("tool_calls", ())) for turn in turns),
        "episode/malformed_calls": sum(turn.is_malformed for turn in turns),
    }


def _without_media(message: Message) -> Message:
    if isinstance(content := message["content"], list):
        content = "".join(part.get("text", f"<{part['type']}>") for part in content)
    return message | {"content": content}
