"""A model that embeds text and images in a shared space, such as SigLIP 2."""

from functools import lru_cache

import torch

from siftlake.arrays import Floats, normalise_vectors
from siftlake.errors import SiftlakeError, get_first_line
from siftlake.ssl.torch_engine import TorchEngine
from siftlake.ssl.transformers_models import load_pretrained, wrap_vision_model


class TextImageModel:
    """The SigLIP model with the hub name or directory `name`. Its `engine` embeds images on `device`."""

    def __init__(self, name: str, device: str) -> None:
        try:
            if (model_type := load_pretrained("AutoConfig", name).model_type) != "siglip":
                raise ValueError(f"it is a {model_type} model")
            model = load_pretrained("SiglipModel", name, dtype=torch.float32)
            processor = load_pretrained("SiglipProcessor", name)
        except Exception as error:  # the hub client, the file readers and transformers raise different exception types
            raise SiftlakeError(
                f"Could not load the text model {name!r}: {get_first_line(error).partition('. ')[0]}. "
                "--text-model takes the hub name or directory of a fixed-resolution SigLIP model."
            ) from error
        self.engine = TorchEngine(*wrap_vision_model(model, processor.image_processor), device)
        self.logit_scale = float(model.logit_scale.detach().exp())  # from a cosine similarity to a logit
        self._text_model = model.text_model.eval()
        self._tokenizer = processor.tokenizer

    @torch.inference_mode()
    def embed_text(self, text: str) -> Floats:
        """Return the unit vector of `text`, which is lower-cased and padded to the maximum length as in training."""
        length = self._text_model.config.max_position_embeddings
        tokens = self._tokenizer(
            text.lower(), padding="max_length", max_length=length, truncation=True, return_tensors="pt"
        )
        return normalise_vectors(self._text_model(input_ids=tokens["input_ids"]).pooler_output[0].numpy())


load_text_model = lru_cache(maxsize=1)(TextImageModel)
