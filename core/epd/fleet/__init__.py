"""How processes find and reach each other: Redis, gRPC and tensor transfer."""
