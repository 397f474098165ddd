"""The public names. Importing this takes seconds, most of them for scikit-learn and Numba."""

from imgnorm._core.messages import DataWarning, LayoutWarning, RangeWarning
from imgnorm._core.padded import Padded
from imgnorm._core.stretch import Stretch
from imgnorm._estimators.fixed import FixedNormalizer, ImageNetNormalizer, VGG16MeanSubtractor
from imgnorm._estimators.grouped import GroupedNormalizer
from imgnorm._estimators.jitter import JitterNormalizer
from imgnorm._estimators.matcher import HistogramMatcher
from imgnorm._estimators.mean_image import MeanImageSubtractor
from imgnorm._estimators.padding import ImagePadder, pad_images, unpad_images, valid_mask
from imgnorm._estimators.per_image import ImageStatistics, PerImageNormalizer
from imgnorm._estimators.persistence import load, save
from imgnorm._estimators.quantiles import QuantileNormalizer
from imgnorm._estimators.reshape import Flatten, Unflatten
from imgnorm._estimators.scalers import MinMaxNormalizer, RobustNormalizer, ZNormalizer
from imgnorm._estimators.whitening import WhiteningNormalizer
from imgnorm._formats.mean_image import read_mean_image, write_mean_image
from imgnorm._io import ImageFiles, read_image

__all__ = [
    "DataWarning",
    "FixedNormalizer",
    "Flatten",
    "GroupedNormalizer",
    "HistogramMatcher",
    "ImageFiles",
    "ImageNetNormalizer",
    "ImagePadder",
    "ImageStatistics",
    "JitterNormalizer",
    "LayoutWarning",
    "MeanImageSubtractor",
    "MinMaxNormalizer",
    "Padded",
    "PerImageNormalizer",
    "QuantileNormalizer",
    "RangeWarning",
    "RobustNormalizer",
    "Stretch",
    "Unflatten",
    "VGG16MeanSubtractor",
    "WhiteningNormalizer",
    "ZNormalizer",
    "load",
    "pad_images",
    "read_image",
    "read_mean_image",
    "save",
    "unpad_images",
    "valid_mask",
    "write_mean_image",
]

# Pickles name the public path, so that the private modules are free to move.
for _name in __all__:
    globals()[_name].__module__ = "imgnorm"
