from draftline.serving.models.frontend import FrontendModel


class TritonPythonModel(FrontendModel):
    """Parses and answers the gateway's requests, beside the orchestrator's loop."""
