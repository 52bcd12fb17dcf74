# For NeMo Gym: the servers of every recipe but R2E.
#   gym env start --config plugins/relax_agents/recipes/gym/policy.yaml --config plugins/relax_agents/recipes/gym/servers.yaml
config_paths:
  - resources_servers/math_with_judge/configs/math_with_judge.yaml
  - resources_servers/calendar/configs/calendar.yaml
  - resources_servers/workplace_assistant/configs/workplace_assistant.yaml
  - resources_servers/reasoning_gym/configs/reasoning_gym.yaml
math_with_judge_simple_agent: {responses_api_agents: {simple_agent: {port: 8201}}}
calendar_simple_agent: {responses_api_agents: {simple_agent: {port: 8202}}}
workplace_assistant_simple_agent: {responses_api_agents: {simple_agent: {port: 8203}}}
reasoning_gym_simple_agent: {responses_api_agents: {simple_agent: {port: 8204}}}
