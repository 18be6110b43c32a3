"""Short programs to copy. Run one with `python -m examples.NAME`."""

import sys
import types

# timm and transformers import torchvision, whose usual build fails in this module beside a torch
# without CUDA. It only serves operators that nothing here uses.
sys.modules.setdefault("torchvision._meta_registrations", types.ModuleType("_meta_registrations"))
