apiVersion: v2
name: flyte-batching
description: One served worker, whose batches the tasks of every pod share.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
