use proptest::prelude::*;

use super::*;

fn reason(console: &str) -> Reason {
    diagnose(console).unwrap().reason
}

#[test]
fn an_empty_console_says_nothing() {
    assert_eq!(diagnose(" \r\n\0\x1b[0m\n"), None);
}

#[test]
fn known_lines_count_with_or_without_a_report() {
    let request = "E0101 certificate_manager.go:562] cannot create certificate signing request:";
    let cases = [
        (
            "could not init cloud provider \"aws\": AWS cloud failed to find ClusterID".to_owned(),
            Reason::ClusterIDMissing,
        ),
        ("failed to parse kubelet flag: unknown flag: --network-plugin".to_owned(), Reason::UnknownKubeletFlag),
        ("\"Unable to register node with API server\" err=\"Unauthorized\"".to_owned(), Reason::TokenRejected),
        ("Unable to register node: nodes is forbidden: User \"i-1\"".to_owned(), Reason::RegistrationFailed),
        ("pluto[9]: Timed out retrieving private DNS name from EC2".to_owned(), Reason::CloudProviderFailed),
        ("early-boot-config[9]: Error PATCHing '/settings': unknown field `x`".to_owned(), Reason::BootstrapFailed),
        (format!("{request} Unauthorized"), Reason::TokenRejected),
        (format!("{request} Post \"https://a\": dial tcp 10.0.0.1:443: i/o timeout"), Reason::APIServerUnreachable),
        (format!("{request} certificatesigningrequests.certificates.k8s.io is forbidden"), Reason::CertificateRefused),
        ("certificate signing request is denied, reason: Unknown".to_owned(), Reason::CertificateRefused),
    ];
    for (line, expected) in cases {
        for console in [
            format!("[ 9.1] kubelet[7]: {line}\r\n[ 9.2] kubelet[7]: cni plugin not initialized\r\n"),
            format!("host login: drover: waiting certificate\r\n[ 9.1] audit\r\ndrover: | {line}\r\n"),
            format!("drover: stage join\n{line}\n"),
        ] {
            let found = diagnose(&console).unwrap();
            assert!(found.reason == expected && found.message.contains(&line), "{found:?}");
        }
    }
}

#[test]
fn only_the_latest_state_counts() {
    let failed = "drover: stage cni\ndrover: failed download https://a/b (try 5)\ndrover: | curl: (6) no host\n";
    assert_eq!(reason(failed), Reason::DownloadFailed);
    assert_eq!(reason(&format!("{failed}drover: stage cni\n")), Reason::DownloadFailed);
    assert_eq!(reason(&format!("{failed}drover: ok download https://a/b\n")), Reason::BootstrapInProgress);
    let later = diagnose(&format!("{failed}drover: stage kubelet\n")).unwrap();
    assert!(later.reason == Reason::BootstrapInProgress && later.message.contains("stage kubelet"), "{later:?}");
}

#[test]
fn an_unknown_failure_shows_the_last_relevant_lines() {
    let found = diagnose("booting\n[\x1b[0;1;31mFAILED\x1b[0m] Failed to mount /data\nlogin:\n").unwrap();
    assert_eq!(found.reason, Reason::BootFailureUnknown);
    assert!(found.message.contains("says: [FAILED] Failed to mount /data. "), "{found:?}");
}

#[test]
fn redaction_hides_secrets_and_nothing_else() {
    let cases = [
        (r#"{"source":"data:;base64,dG9rZW4="}"#, r#"{"source":"data:***"#),
        ("token=\"abc123.0123456789abcdef\"", "token=\"abc123.***\""),
        ("abc123.01234567\x1b[0m89abc\0def", "abc123.***"),
        ("via http://me:p@s/s@proxy:3128,https://key@b", "via http://***@proxy:3128,https://***@b"),
    ];
    for (text, expected) in cases {
        assert_eq!(redact(text), expected);
    }
    let harmless = "ip-10-0-0-1.eu-central-1.compute.internal https://r.example/pause@sha256:0 日本";
    assert_eq!(redact(harmless), harmless);
}

proptest! {
    #![proptest_config(crate::api::property_tests::seeded())]

    #[test]
    fn any_console_gives_a_short_clean_message(
        start in "(drover: (failed download|waiting kubelet|stage x)\ndrover: \\| )?",
        before in "(?s).{0,900}",
        after in "(?s).{0,900}",
    ) {
        let message = diagnose(&format!("{start}{before} error abc123.0123456789abcdef {after}")).unwrap().message;
        prop_assert!(message.chars().count() < 1600 && !message.contains(char::is_control));
        prop_assert!(!message.contains("0123456789abcdef"));
    }
}
