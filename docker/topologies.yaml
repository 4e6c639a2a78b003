# What compose.yaml's workers do under each EPD_TOPOLOGY. Roles that share a process run in the
# service of the last of them. p/d and pd are for models that read text only. Under auto, each
# replica of decode chooses its own role.
services:
  encoder in e/p/d: &encoder
    command: [encoder]
    deploy:
      replicas: ${EPD_ENCODERS:-1}
  prefill in e/p/d: &prefill
    command: [prefill]
    deploy:
      replicas: ${EPD_PREFILLS:-1}
  decode in e/p/d: &decode
    command: [decode]
    deploy:
      replicas: ${EPD_DECODES:-1}

  encoder in e/pd: *encoder
  prefill in e/pd: &no-prefill
    command: [prefill]
    deploy:
      replicas: 0
  decode in e/pd: &prefill-and-decode
    <<: *decode
    command: [worker, --roles, pd]

  encoder in ep/d: &no-encoder
    command: [encoder]
    deploy:
      replicas: 0
  prefill in ep/d:
    <<: *prefill
    command: [worker, --roles, ep]
  decode in ep/d: *decode

  encoder in epd: *no-encoder
  prefill in epd: *no-prefill
  decode in epd:
    <<: *decode
    command: [worker, --roles, epd]

  encoder in auto: *no-encoder
  prefill in auto: *no-prefill
  decode in auto:
    <<: *decode
    command: [worker, --roles, auto]

  encoder in p/d: *no-encoder
  prefill in p/d: *prefill
  decode in p/d: *decode

  encoder in pd: *no-encoder
  prefill in pd: *no-prefill
  decode in pd: *prefill-and-decode
