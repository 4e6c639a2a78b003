"""The public faces of the pipeline: OpenAI's REST API and the gRPC service."""
