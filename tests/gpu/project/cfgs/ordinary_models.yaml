entry: ordinary_models.main
steps: 8
models: [unet, flow, speech, lstm, critic, compiled]
