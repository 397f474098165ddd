"""These need the integrations extra, so only ``make test-integrations`` collects them."""

import os

os.environ |= {"HF_HUB_OFFLINE": "1", "NO_ALBUMENTATIONS_UPDATE": "1"}
