from draftline.serving.models.preprocessing import PreprocessingModel


class TritonPythonModel(PreprocessingModel):
    """Text and images to ids and pixels."""
