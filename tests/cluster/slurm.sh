#!/usr/bin/env bash
# A small Slurm cluster of this machine's slurm-wlm and munge, with all its files in DIR. It needs root.
#
#   slurm.sh configure DIR HOST...   the first host is the controller too
#   slurm.sh munge|controller|node DIR   run one daemon in the foreground
#
# Clients need SLURM_CONF=DIR/slurm.conf. A job in the partition "urgent" preempts the others.
set -euo pipefail
command=$1
folder=$2
shift 2
export SLURM_CONF=$folder/slurm.conf

case $command in
  configure)
    mkdir -p "$folder/state"
    (umask 077 && head -c 128 /dev/urandom >"$folder/munge.key")
    cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=$1
SlurmUser=root
AuthInfo=socket=$folder/munge.socket,cred_expire=5
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/spool-%n
SlurmctldPidFile=$folder/controller.pid
SlurmdPidFile=$folder/%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=$(IFS=, && echo "$*") CPUs=2
PartitionName=usual Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
END
    ;;
  munge)
    exec /usr/sbin/munged --foreground --force --key-file "$folder/munge.key" --socket "$folder/munge.socket" \
      --pid-file "$folder/munge.pid" --seed-file "$folder/munge.seed"
    ;;
  controller) exec /usr/sbin/slurmctld -D ;;
  node) exec /usr/sbin/slurmd -D ;;
esac
