"""Let timm and transformers import in this venv, if its torchvision does not fit its torch.

torchvision's usual build fails to register its operators beside a torch without CUDA. Nothing here
uses them, so every process of the venv then leaves that module out.
"""

import importlib.util
import subprocess
import sys
import sysconfig
from pathlib import Path

MODULE = "torchvision._meta_registrations"
hook = Path(sysconfig.get_path("purelib"), "mend_torchvision.pth")
hook.unlink(missing_ok=True)
if importlib.util.find_spec("torchvision") is not None:
    tried = subprocess.run([sys.executable, "-c", "import torchvision"], capture_output=True)
    if b"torchvision::nms does not exist" in tried.stderr:
        hook.write_text(f"import sys; sys.modules[{MODULE!r}] = type(sys)({MODULE!r})\n", "utf-8")
