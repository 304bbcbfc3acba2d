"""The control loop over a job's actors, and its workloads: training, inference, a script's fit."""
