runcmd:
- [systemctl, daemon-reload]
- [systemctl, enable, drover-bootstrap.service]
- [systemctl, start, --no-block, drover-bootstrap.service]
