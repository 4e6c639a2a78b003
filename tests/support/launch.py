"""The entry point of a forked service. The fork server has imported the slow libraries once."""

import multiprocessing
import os
import sys

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "epd_cli.main",
        "epd_cli.worker",
        "epd_gateway.service",
        "transformers.tokenization_utils_tokenizers",
        "transformers.utils.chat_template_utils",
    ]
)


def run_epd(arguments, environment, log_path, prepare):
    log = os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.clear()
    os.environ.update(environment)
    if prepare:
        prepare()
    from epd_cli.main import main

    sys.argv = ["epd", *arguments]
    main()
