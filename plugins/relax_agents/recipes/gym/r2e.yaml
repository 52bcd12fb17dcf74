# For NeMo Gym, in place of servers.yaml: OpenHands on R2E's tasks. It needs Apptainer and the tasks' images.
config_paths: [responses_api_agents/swe_agents/configs/swebench_openhands_training.yaml]
swe_agents_train:
  responses_api_agents:
    swe_agents: &tasks
      port: 8205
      container_formatter: ${oc.env:R2E_IMAGES}
      dataset_path: ${oc.env:R2E_ROWS}
swe_agents_val: {responses_api_agents: {swe_agents: {<<: *tasks, port: 8206}}}
