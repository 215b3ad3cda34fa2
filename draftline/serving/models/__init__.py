"""What each `model.py` of the repository delegates to. Importable only inside a model's process."""

from draftline.serving.encoding import use_utf8

use_utf8()
