//! Standard output, whose reader may leave early, as `head` does.

use std::io::Write;

/// Prints a line, and says whether anybody still reads them.
pub(crate) fn print(line: impl std::fmt::Display) -> anyhow::Result<bool> {
    match writeln!(std::io::stdout(), "{line}") {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(false),
        result => Ok(result.map(|()| true)?),
    }
}

/// Prints the report of a subnet in conformance mode, and says whether it has passed.
pub(crate) fn conformance(subnet: &ehca_device::Subnet) -> bool {
    let report = subnet.conformance();
    // The verdict stands even if nobody reads this.
    _ = print(report.to_string().trim_end());
    report.findings.is_empty()
}
