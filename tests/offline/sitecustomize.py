"""Guards the processes that the cloud tests start."""

import network_guard

network_guard.close_other_doors(setattr)
