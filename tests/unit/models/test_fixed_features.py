"""The fixed feature extractors that precede a sparse head."""

import pytest
import torch

from nflkit.models.scattering import Scattering
from nflkit.models.small_networks import RowToImage
from nflkit.models.thresholds import Thresholds


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 32, 32), (3, 5, 9), (1, 1, 1), (3, 70, 40)])
def test_scattering_is_independent_of_batch_at_any_image_size(shape):
    images = torch.cat([torch.rand(40, *shape), torch.zeros(1, *shape)])
    features = Scattering()(images)
    assert (
        features.isfinite().all()
        and features.shape[1] == Scattering()(torch.rand(1, shape[0], 8, 8)).shape[1]
    )
    torch.testing.assert_close(Scattering()(images[35:36]), features[35:36], atol=1e-4, rtol=0)


def test_scattering_encodes_stripe_orientation_but_not_phase():
    def create_stripes(shift):
        return ((torch.arange(32) + shift) * 2.3).sin().expand(1, 1, 32, 32) / 2 + 0.5

    vertical, shifted, horizontal = (
        Scattering()(image)[0, :4] for image in (create_stripes(0), create_stripes(1), create_stripes(0).mT)
    )
    assert (vertical.argmax(), horizontal.argmax()) == (0, 2) and (vertical - shifted).abs().max() < 0.2


def test_thresholds_are_deterministic():
    rows = torch.rand(5, 6) * 2 - 1
    assert torch.equal(Thresholds(6, 4)(rows), Thresholds(6, 4)(rows))


def test_threshold_features_encode_value_in_unary():
    assert Thresholds(1, 1)(torch.tensor([[0.01]]))[0, 1:64].tolist() == [1] * 32 + [0] * 31


def test_threshold_feature_count_is_bounded_for_wide_table():
    assert Thresholds(4000, 4000)(torch.zeros(1, 4000)).shape[1] < 10_000


def test_thresholds_are_finite_without_numeric_columns():
    assert Thresholds(3, 0)(torch.ones(2, 3)).isfinite().all()


def test_row_is_padded_to_smallest_square_image():
    image = RowToImage()(torch.arange(1.0, 19)[None])[0, 0]
    assert image.shape == (5, 5) and image[3].tolist() == [16, 17, 18, 0, 0]
