# A LightningCLI file, not a hooklog config. It works with lightning and with pytorch-lightning:
#   python train.py fit --config configs/lightning-cli.yaml

trainer:
  log_every_n_steps: 10
  callbacks:
    - class_path: hooklog.lightning.HookLogCallback
      init_args:
        # Any option of defaults.yaml goes here. So does a file of them, as in config: configs/always-on.yaml
        every: 20
        record: [activations, gradients, updates]
        # Also capture the first batch of each validation run.
        validation: true
