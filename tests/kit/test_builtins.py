"""The built-in components keep the contracts that plugins are held to."""

import pytest

from relax_core.registry import Registry
from relax_core.testing import contracts


def built_in(kind):
    return [entry.component.name for entry in Registry().entries[kind] if entry.package == "relax-core"]


class TestEstimators(contracts.EstimatorContract):
    @pytest.fixture(autouse=True, params=built_in("estimator"))
    def each_estimator(self, request):
        self.component = request.param


class TestLosses(contracts.LossContract):
    @pytest.fixture(autouse=True, params=built_in("loss"))
    def each_loss(self, request):
        self.component = request.param


class TestHfBridge(contracts.BridgeContract):
    component = "hf"

    # Tied weights; a window and soft caps; learned positions and dropout; layers that cannot pack.
    @pytest.fixture(autouse=True, params=["llama", "gemma2", "gpt2", "lfm2"])
    def each_architecture(self, request):
        self.model_type = request.param


class TestEmbedded(contracts.EngineContract):
    component = "embedded"


class TestEmbeddedWithoutPacking(TestEmbedded):
    model_type = "lfm2"


class TestColocated(contracts.WeightSyncContract):
    component = "colocated"


class TestChatMl(contracts.DialectContract):
    component = "chatml"


class TestGenerationMarkers(contracts.DialectContract):
    component = "markers"
    chat_template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
        "{% generation %}{{ m.content }}<|im_end|>\n{% endgeneration %}{% else %}{{ m.content }}<|im_end|>\n{% endif %}"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


class TestLlama3(contracts.DialectContract):
    component = "llama3"
    chat_template = (
        "{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{{ m.content }}<|eot_id|>"
        "{% endfor %}{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
    )
    special_tokens = ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>")
    reply_end = "<|eot_id|>"


class TestGeneral(TestLlama3):
    component = "general"
    foreign_templates = (None,)


class TestMath(contracts.RewardContract):
    component = "math"
