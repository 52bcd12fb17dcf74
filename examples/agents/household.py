"""ALFWorld's text games. Run as a script with a folder of games, it prints a row for each that can be solved."""

import json
import sys
import threading
from pathlib import Path

import textworld
from alfworld.agents.environment.alfred_tw_env import AlfredDemangler

PROMPT = "Do the task. Each time, answer with one of the listed commands, and nothing else."

# All games share TextWorld's parsers, which are not made for threads.
LOCK = threading.Lock()


class Household:
    def reset(self, metadata: dict) -> list[dict]:
        wanted = textworld.EnvInfos(won=True, admissible_commands=True)
        with LOCK:
            self._game = textworld.start(metadata["game"], wanted, wrappers=[AlfredDemangler()])
            state = self._game.reset()
        return [{"role": "system", "content": PROMPT}, {"role": "user", "content": described(state)}]

    def step(self, reply: dict) -> tuple[str, float, bool]:
        with LOCK:
            state, _, is_done = self._game.step(reply["content"].strip().partition("\n")[0].lower())
        return described(state), float(state["won"]), is_done

    def close(self) -> None:
        self._game.close()


def described(state: dict) -> str:
    return f"{state['feedback'].strip()}\nCommands: {'; '.join(state['admissible_commands'])}"


if __name__ == "__main__":
    for game in sorted(Path(sys.argv[1]).resolve().rglob("game.tw-pddl")):
        if json.loads(game.read_text()).get("solvable"):
            print(json.dumps({"prompt": "/".join(game.parts[-3:-1]), "game": str(game)}))
