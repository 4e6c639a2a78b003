"""Streams a description of a picture over gRPC, which takes the file's bytes as they are.

python examples/grpc_chat.py cat.jpg [127.0.0.1:50051]
"""

import os
import sys
from pathlib import Path

import epd
from epd.v1.gateway_pb2 import Image


def main(picture: str, address: str = "127.0.0.1:50051") -> None:
    image = Image(data=Path(picture).read_bytes(), detail="low")
    with epd.Client(address, os.environ.get("EPD_API_KEY")) as client:
        for delta in client.stream(image, "Describe this picture.", max_tokens=40, temperature=0):
            print(delta.text, end="", flush=True)
    print()


if __name__ == "__main__":
    main(*sys.argv[1:])
