apiVersion: v2
name: epd
description: Serves a vision-language model as encoder, prefill and decode services.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0" # for preStop's sleep
