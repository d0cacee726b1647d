import pytest
import torch
import transformers

from siftlake.training.networks.transformers_detector import CLASSIFIER_LEARNING_RATE, TransformersDetector
from siftlake.training.runtime import ModelConfig


@pytest.fixture(scope="module")
def half_precision_rt_detr(tmp_path_factory):
    """A tiny RT-DETR with the default 300 queries, saved in fp16."""
    directory = tmp_path_factory.mktemp("rt_detr")
    backbone_config = transformers.RTDetrResNetConfig(
        embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, layer_type="basic", out_indices=[2, 3, 4]
    )
    config = transformers.RTDetrConfig(
        backbone_config=backbone_config, encoder_in_channels=[8] * 3, encoder_hidden_dim=32, encoder_ffn_dim=32,
        d_model=32, decoder_in_channels=[32] * 3, decoder_ffn_dim=32, decoder_layers=2, num_labels=7,
    )  # fmt: skip
    torch.manual_seed(0)
    transformers.RTDetrForObjectDetection(config).half().save_pretrained(directory)
    transformers.RTDetrImageProcessor().save_pretrained(directory)
    return str(directory)


def test_half_precision_checkpoint_predicts_on_smallest_tile(half_precision_rt_detr):
    detector = TransformersDetector(half_precision_rt_detr)
    side = detector.round_input_side(40)
    assert (side, detector.round_input_side(200)) == (128, 192)  # 16 x 16 + 8 x 8 + 4 x 4 positions for 300 queries
    detector.configure(ModelConfig.create_square("detect", ["cat", "dog"], side))
    scores, boxes = detector.eval()(torch.zeros(1, side, side, 3, dtype=torch.uint8))
    assert (scores.shape, boxes.shape) == ((1, 300, 2), (1, 300, 4))
    assert {parameter.dtype for parameter in detector.parameters()} == {torch.float32}


def test_exactly_the_reinitialised_parameters_have_classifier_learning_rate(half_precision_rt_detr):
    detector = TransformersDetector(half_precision_rt_detr)
    original_shapes = {name: parameter.shape for name, parameter in detector.named_parameters()}
    detector.configure(ModelConfig.create_square("detect", ["cat", "dog"], 128))
    rates, parameters = dict(detector.select_trainable_parameters(False)), dict(detector.named_parameters())
    resized_names = {name for name, parameter in parameters.items() if parameter.shape != original_shapes[name]}
    assert any("enc_score_head" in name for name in resized_names)
    assert {name for name in parameters if rates[parameters[name]] == CLASSIFIER_LEARNING_RATE} == resized_names
