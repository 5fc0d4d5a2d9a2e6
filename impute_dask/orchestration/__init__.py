"""The Prefect flows. Importing this package turns Prefect's telemetry off."""

import os

NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
}

os.environ.update(NO_TELEMETRY | os.environ)
