"""The decision: chain, ledger, cost, waiting line and calibration. No I/O; time is an argument."""
