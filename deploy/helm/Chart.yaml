apiVersion: v2
name: prefix-router
description: Sends each LLM request to the vLLM pod that already has its prompt cached
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
