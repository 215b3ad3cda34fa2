from draftline.serving.models.fuser import FuserModel


class TritonPythonModel(FuserModel):
    """Token rows, image features and a caller's own rows to one matrix."""
