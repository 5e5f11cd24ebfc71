"""A simulated vLLM server: its HTTP APIs and metrics, over the engine model."""

from sim.pod.config import PodConfig
from sim.pod.launch import launch_pods
from sim.pod.server import Pod, Received

__all__ = ["Pod", "PodConfig", "Received", "launch_pods"]
