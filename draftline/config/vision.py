"""The `[vision]` table."""

from draftline.config.section import Section


class VisionSettings(Section):
    feature_cache_mib: int = 512
    """Memory for the features of images seen before."""
