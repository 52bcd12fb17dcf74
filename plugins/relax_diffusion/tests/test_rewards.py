import base64
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageFont
from relax_diffusion.rewards import Compressibility, Ocr, edit_distance
from transformers import CLIPConfig, CLIPImageProcessor, CLIPModel, CLIPProcessor

from relax_core import UserError
from relax_core.data.rows import Row
from relax_core.interfaces.reward import Reply
from relax_core.rewards.parts import RewardParts
from relax_core.testing.tiny import VOCAB_SIZE, tiny_tokenizer

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 160, 3), np.uint8))


def sign(text):
    image = Image.new("RGB", (160, 32), "white")
    ImageDraw.Draw(image).text((80, 16), text, "black", ImageFont.load_default(22), "mm")
    return image


def replies(row, *images):
    return [Reply(row, "", [], False, 0, 1, image) for image in images]


@pytest.mark.parametrize("one_line", [True, pytest.param(False, marks=pytest.mark.long)])
def test_ocr_scores_the_spelling(one_line):
    pytest.importorskip("rapidocr")
    (reward := Ocr(one_line)).load()
    scores = reward.score(replies(Row('a sign that says "Open Late"'), sign("OPEN LATE"), sign("OPEN GATE"), sign("")))
    assert [(score["score"], score["exact"]) for score in scores] == [(1, 1), (7 / 8, 0), (0, 0)]
    assert reward.score(replies(Row('"other"', label=2048), sign("2048")))[0]["score"] == 1
    with pytest.raises(UserError, match="row 3: the reward ocr needs"):
        reward.check(Row("a cat", place="row 3"))


def test_edit_distance():
    pairs = [("kitten", "sitting"), ("", "abc"), ("abc", ""), ("flaw", "lawn")]
    assert [edit_distance(*pair) for pair in pairs] == [3, 3, 3, 2]


def test_a_plainer_image_compresses_better():
    blank, written, noise = Compressibility().score(replies(Row(""), sign(""), sign("OPEN"), NOISE))
    assert 0 > blank > written > noise


def test_pickscore_is_clips_scaled_cosine(job_of, tmp_path):
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = shape | {"vocab_size": VOCAB_SIZE, "max_position_embeddings": 12, "bos_token_id": 1, "eos_token_id": 2}
    model = CLIPModel(CLIPConfig(text_config=text, vision_config=shape | {"image_size": 32, "patch_size": 16})).eval()
    processor = CLIPProcessor(CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32), tiny_tokenizer())
    for part in (model, processor):
        part.save_pretrained(tmp_path / "clip")
    row, images = Row("a prompt that is longer than the model reads"), [sign("OPEN"), NOISE]
    reward = RewardParts(job_of("reward.name=pickscore", f"reward.path={tmp_path}/clip"), [row]).rewards["pickscore"]
    with reward.started():
        scores = reward.score(replies(row, *images))
    words = model.get_text_features(**processor(text=row.prompt[:12], return_tensors="pt")).pooler_output
    seen = model.get_image_features(**processor(images=images, return_tensors="pt")).pooler_output
    assert scores == pytest.approx((model.logit_scale.exp() * torch.cosine_similarity(words, seen)).tolist(), abs=1e-4)


def test_a_function_gets_the_image_and_no_text(job_of, tmp_path):
    (tmp_path / "own.py").write_text("def any(**given): return given\ndef text(response): ...\n")
    reward = RewardParts(job_of(f"reward.name={tmp_path}/own.py:any"), []).rewards["any"]
    assert reward.score(replies(Row("noise"), NOISE)) == [
        {"prompt": "noise", "image": NOISE, "label": None, "metadata": {}}
    ]
    with pytest.raises(UserError, match="'response' that cannot be filled"):
        RewardParts(job_of(f"reward.name={tmp_path}/own.py:text"), [])


def test_a_server_gets_the_image_as_a_png(job_of):
    class Scorer(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            image = Image.open(io.BytesIO(base64.b64decode(request["image"])))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"1" if image.tobytes() == NOISE.tobytes() and request["prompt"] == "noise" else b"0")

    with HTTPServer(("127.0.0.1", 0), Scorer) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            job = job_of("reward.name=http", f"reward.url=http://127.0.0.1:{server.server_port}")
            scores = RewardParts(job, []).rewards["http"].score(replies(Row("noise"), NOISE, sign("")))
        finally:
            server.shutdown()
    assert scores == [{"score": 1}, {"score": 0}]
