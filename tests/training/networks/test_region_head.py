import numpy as np

from siftlake.training.networks.region_head import RegionHead


def test_feature_model_fits_fewer_features_than_mixture_components():
    head = RegionHead([8], class_count=2, decoder="pyramid")
    feature_maps = np.random.default_rng(0).normal(size=(2, 1, 1, 8)).astype(np.float32)
    head.fit_feature_model(list(feature_maps), seed=0)
    assert np.isfinite(head["means"]).all()
