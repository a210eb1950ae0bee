# Packs the finished tree that `cargo xtask dist` names.
%global __os_install_post %{nil}
%global _build_id_links none
%global _binary_payload w6.xzdio
%global _binary_filedigest_algorithm 8
%global _build_name_fmt %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm
%global _buildhost localhost
%global use_source_date_epoch_as_buildtime 1
%global clamp_mtime_to_source_date_epoch 1

Name: varek
Version: @VERSION@
Release: 1
Summary: Confines an AI agent's processes and leaves signed evidence
License: MIT
Packager: @MAINTAINER@
Recommends: ca-certificates

%description
VAREK decides every file access, launch and connection of a command against
a policy, in the kernel with BPF-LSM or through a seccomp mediator, and
records each verdict in a signed stream.

%install
cp -a "%{tree}/." "%{buildroot}"

%post
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || :
    # Live runs go on through a restart.
    systemctl try-restart varek.service || :
fi

%preun
if [ "$1" = 0 ]; then
    systemctl --quiet disable --now varek.service || :
fi

%postun
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || :
fi

%files
/usr/bin/varek
/usr/lib/systemd/system/varek.service
/usr/share/bash-completion/completions/varek
/usr/share/fish/vendor_completions.d/varek.fish
/usr/share/zsh/site-functions/_varek
/usr/share/varek
%doc /usr/share/man/man1/*
%dir /usr/share/doc/varek
%doc /usr/share/doc/varek/*.md
%doc /usr/share/doc/varek/deploy
%doc /usr/share/doc/varek/docs
%doc /usr/share/doc/varek/policies
%license /usr/share/doc/varek/copyright
