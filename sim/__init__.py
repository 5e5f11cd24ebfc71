"""The laboratory: engine model, simulated pod, traces, replay, baselines and reports."""
