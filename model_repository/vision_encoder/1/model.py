from draftline.serving.models.vision import VisionEncoderModel


class TritonPythonModel(VisionEncoderModel):
    """Pixels through the vision tower."""
