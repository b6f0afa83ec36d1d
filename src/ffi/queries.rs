//! `select` and its relatives.

use std::any::Any;
use std::cell::RefCell;
use std::ffi::c_char;
use std::ptr;
use std::thread::LocalKey;

use super::arguments::{c_string, out, sized, text};
use super::status::{guard, r4d_status};
use crate::comm::presumed_setting;
use crate::error::{Result, ensure};
use crate::select::{self, Keyword, Query, Row, Value, Verdict, history, table};

/// One key-value pair of a query. `R4D_NUMBER` and `R4D_TEXT` make them.
#[repr(C)]
pub struct r4d_keyword {
    /// `sizeof(r4d_keyword)`.
    pub struct_size: u64,
    pub key: *const c_char,
    /// The value, or null if it is `number`.
    pub text: *const c_char,
    pub number: i64,
}

/// Whether one row serves a query.
#[repr(C)]
pub struct r4d_verdict {
    pub struct_size: u64,
    pub name: *const c_char,
    /// 1 or 0.
    pub ok: i64,
    /// The first constraint that failed; empty if none did.
    pub reason: *const c_char,
}

/// One row of the kernel table.
#[repr(C)]
pub struct r4d_kernel {
    pub struct_size: u64,
    /// With `r4d_` before it, a function of this library.
    pub name: *const c_char,
    pub family: *const c_char,
    pub op: *const c_char,
    pub computes: *const c_char,
    pub shape: *const c_char,
    /// Separated by commas.
    pub dtypes: *const c_char,
    /// Separated by semicolons.
    pub constraints: *const c_char,
}

/// One distinct question to `r4d_select`, with its latest answer.
#[repr(C)]
pub struct r4d_selection {
    pub struct_size: u64,
    pub op: *const c_char,
    /// Those that this release knows.
    pub keywords: *const *const r4d_keyword,
    pub keyword_count: u64,
    /// Null if no row served.
    pub kernel: *const c_char,
    /// Why none did; empty otherwise.
    pub reason: *const c_char,
    /// How often it was asked.
    pub count: u64,
}

/// Owns what a function hands to C, until the same thread calls that function again.
#[derive(Default)]
struct Loan(Vec<Box<dyn Any>>);

impl Loan {
    fn text(&mut self, text: &str) -> *const c_char {
        let owned = c_string(text);
        let pointer = owned.as_ptr();
        self.0.push(Box::new(owned));
        pointer
    }

    /// A list of pointers, so that the structs can grow.
    fn list<T: 'static>(&mut self, items: Vec<T>) -> *const *const T {
        let pointers: Vec<*const T> = items.iter().map(ptr::from_ref).collect();
        let first = pointers.as_ptr();
        self.0.push(Box::new((items, pointers)));
        first
    }

    /// # Safety
    /// `rows` and `count` are null or writable.
    unsafe fn lend<T: 'static>(
        keeper: &'static LocalKey<RefCell<Self>>,
        rows: *mut *const *const T,
        count: *mut u64,
        make: impl FnOnce(&mut Self) -> Vec<T>,
    ) -> Result<()> {
        // SAFETY: the caller vouches for both.
        let (rows, count) = unsafe { (out("rows", rows)?, out("count", count)?) };
        let mut loan = Self::default();
        let items = make(&mut loan);
        count.write(items.len() as u64);
        rows.write(loan.list(items));
        keeper.set(loan);
        Ok(())
    }
}

thread_local! {
    static VERDICTS: RefCell<Loan> = RefCell::default();
    static KERNELS: RefCell<Loan> = RefCell::default();
    static SELECTIONS: RefCell<Loan> = RefCell::default();
}

/// # Safety
/// `first` is null or points to `count` keywords.
pub unsafe fn read_keywords(first: *const r4d_keyword, count: u64) -> Result<Vec<Keyword>> {
    const MOST: u64 = 1024;
    ensure!(count <= MOST, InvalidArgument, "keyword_count is {count}; the limit is {MOST}");
    let (mut keywords, mut next) = (Vec::new(), first);
    for _ in 0..count {
        // SAFETY: the caller vouches for the array, whose elements say how long they are.
        unsafe {
            let given = sized("a keyword", next)?;
            let value = match given.text.is_null() {
                true => Value::Number(given.number),
                false => Value::Text(text("text", given.text)?.into()),
            };
            keywords.extend(Keyword::new(&text("a keyword's key", given.key)?, value));
            next = next.byte_add(given.struct_size as usize);
        }
    }
    Ok(keywords)
}

/// # Safety
/// `rows` and `count` are null or writable.
pub unsafe fn lend_verdicts(
    verdicts: &[(&Row, Verdict)],
    rows: *mut *const *const r4d_verdict,
    count: *mut u64,
) -> Result<()> {
    let make = |loan: &mut Loan| {
        let convert = |(row, verdict): &(&Row, Verdict)| r4d_verdict {
            struct_size: size_of::<r4d_verdict>() as u64,
            name: row.symbol.as_ptr(),
            ok: verdict.is_ok().into(),
            reason: loan.text(verdict.as_ref().err().map_or("", String::as_str)),
        };
        verdicts.iter().map(convert).collect()
    };
    // SAFETY: the caller vouches for both.
    unsafe { Loan::lend(&VERDICTS, rows, count, make) }
}

/// Names the best kernel for `op` ("allreduce", "reduce_scatter", "all_gather", "broadcast",
/// "allreduce_rmsnorm" or "sample_top32") under the keywords:
///
/// - `world_size`: required
/// - `dtype`: a name or an `R4D_DTYPE_` number; bf16 unless given
/// - `numel`: the elements in a rank's input; some size unless given
/// - `rows`, `cols`: the input's shape, for the last two ops
/// - `reduce`: a name or an `R4D_REDUCE_` number; sum unless given
/// - `exact`: 1 unless given
/// - `comm`: 1 if the host will call an all-reduce answer with a communicator
/// - `min_abi`: the ABI that introduced the newest keyword given, since unknown ones are ignored
///
/// With `r4d_` before it, the static string `*name` is a function of this library. If none serves,
/// `*name` is null, the status is `R4D_UNSUPPORTED`, and `r4d_last_error` says why. This starts the
/// GPU driver but creates no context; a host that forks asks afterwards.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn r4d_select(
    op: *const c_char,
    keywords: *const r4d_keyword,
    keyword_count: u64,
    name: *mut *const c_char,
) -> r4d_status {
    let choose = |op: &str, keywords: &[Keyword]| {
        select::select(op, &Query::parse(keywords), presumed_setting)
    };
    // SAFETY: the header's contract.
    guard(|| unsafe { answer(op, keywords, keyword_count, name, choose) })
}

/// # Safety
/// The contract of `r4d_select`.
pub unsafe fn answer(
    op: *const c_char,
    keywords: *const r4d_keyword,
    keyword_count: u64,
    name: *mut *const c_char,
    choose: impl FnOnce(&str, &[Keyword]) -> Result<&'static Row>,
) -> Result<()> {
    // SAFETY: the caller vouches for all.
    let (name, op, keywords) = unsafe {
        (
            out("name", name)?.write(ptr::null()),
            text("op", op)?,
            read_keywords(keywords, keyword_count)?,
        )
    };
    let answer = choose(&op, &keywords);
    history::record(&op, keywords, &answer);
    *name = answer?.symbol.as_ptr();
    Ok(())
}

/// For each row of `op`, whether it serves the query of `r4d_select`, and if not, why. The list
/// belongs to r4d, and lasts until this thread next asks for verdicts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn r4d_explain(
    op: *const c_char,
    keywords: *const r4d_keyword,
    keyword_count: u64,
    rows: *mut *const *const r4d_verdict,
    count: *mut u64,
) -> r4d_status {
    // SAFETY: the header's contract.
    guard(|| unsafe {
        let (op, keywords) = (text("op", op)?, read_keywords(keywords, keyword_count)?);
        lend_verdicts(
            &select::explain(&op, &Query::parse(&keywords), presumed_setting),
            rows,
            count,
        )
    })
}

/// The kernel table. Touches no driver. The list belongs to r4d, and lasts until this thread next
/// calls this function.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn r4d_kernels(
    rows: *mut *const *const r4d_kernel,
    count: *mut u64,
) -> r4d_status {
    let make = |loan: &mut Loan| {
        let convert = |row: &Row| r4d_kernel {
            struct_size: size_of::<r4d_kernel>() as u64,
            name: row.symbol.as_ptr(),
            family: loan.text(row.family),
            op: loan.text(row.op.name()),
            computes: loan.text(row.computes),
            shape: loan.text(row.shape()),
            dtypes: loan.text(&Vec::from_iter(row.dtypes().map(|dtype| dtype.name())).join(",")),
            constraints: loan
                .text(&Vec::from_iter(row.constraints.iter().map(ToString::to_string)).join(";")),
        };
        table::ROWS.iter().map(convert).collect()
    };
    // SAFETY: the header's contract.
    guard(|| unsafe { Loan::lend(&KERNELS, rows, count, make) })
}

/// The latest 256 distinct questions to `r4d_select`, from all threads. The list belongs to r4d,
/// and lasts until this thread next calls this function.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn r4d_selections(
    rows: *mut *const *const r4d_selection,
    count: *mut u64,
) -> r4d_status {
    let make =
        |loan: &mut Loan| history::all().iter().map(|asked| lend_selection(loan, asked)).collect();
    // SAFETY: the header's contract.
    guard(|| unsafe { Loan::lend(&SELECTIONS, rows, count, make) })
}

fn lend_selection(loan: &mut Loan, asked: &history::Selection) -> r4d_selection {
    let convert = |keyword: &Keyword| {
        let (text, number) = match &keyword.value {
            Value::Text(text) => (loan.text(text), 0),
            Value::Number(number) => (ptr::null(), *number),
        };
        r4d_keyword {
            struct_size: size_of::<r4d_keyword>() as u64,
            key: loan.text(keyword.key),
            text,
            number,
        }
    };
    let keywords = asked.keywords.iter().map(convert).collect();
    r4d_selection {
        struct_size: size_of::<r4d_selection>() as u64,
        op: loan.text(&asked.op),
        keywords: loan.list(keywords),
        keyword_count: asked.keywords.len() as u64,
        kernel: asked.answer.as_ref().map_or(ptr::null(), |row| row.symbol.as_ptr()),
        reason: loan.text(asked.answer.as_ref().err().map_or("", String::as_str)),
        count: asked.count,
    }
}
