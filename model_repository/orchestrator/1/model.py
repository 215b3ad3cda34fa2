from draftline.serving.models.orchestrator import OrchestratorModel


class TritonPythonModel(OrchestratorModel):
    """Schedules requests, runs the decoding loop and streams the answers."""
