"""Default option values for the Python API, the CLI and the dashboard. This module imports nothing."""

LAKE = "lake"
ENCODER = "vit_small_patch14_dinov2.lvd142m"
# `train` chooses between ENCODER and these.
LARGER_ENCODERS = {ENCODER: ["vit_base_patch14_dinov2.lvd142m"]}  # with the same patch size
SMALL_CNN = "mobilenetv3_large_100.ra_in1k"
TEXTURE_CNN = "resnet18.tv_in1k"  # slower, but its wide early layers locate fine defects in greyscale images
TEXT_MODEL = "google/siglip2-base-patch16-224"
SAM_CHECKPOINT = "facebook/sam2.1-hiera-tiny"
BACKBONE = "resnet18.tv_in1k"
METHOD = "nnclr"
ARCHITECTURE = "light"
LOSS = "weighted"
DIFFUSION_MODELS = {"cpu": "google/ddpm-cifar10-32", "cuda": "stable-diffusion-v1-5/stable-diffusion-v1-5"}
PROMPT = "a photo of {label}"
MINUTES = 10.0
PRECISION = "auto"
DEVICE = "auto"
LABEL_SET = "default"
STRATEGY = "herding"
SELECTION_BATCH_SIZE = 50  # samples per selection round
ACCEPTED_ERROR = 0.05  # the error rate allowed among accepted predictions
MATCH_IOU = 0.5  # the minimum IoU of a true positive with its ground-truth box
FPS = 1.0
MAX_FPS = 1_000_000
LABEL_MARGIN_SECONDS = 0.5
SMOOTHING_SECONDS = 0.5
SEARCH_RESULT_COUNT = 10  # results per search
POLICY = "withhold"
HOLDOUT_FRACTION = 0.1  # the fraction of samples in each holdout split
MIN_PER_CLASS = 5
MAX_NOISE = 0.2
HOST = "127.0.0.1"
PORT = 8501
SEED = 0
MAX_SEED = 2**32 - 1  # the largest seed that scikit-learn accepts
