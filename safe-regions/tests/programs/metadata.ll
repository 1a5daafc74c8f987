; As another pass would leave it: two marked accesses, and with an argument an unmarked one.
target triple = "x86_64-pc-linux-gnu"

declare i8* @cofferdam_safe_alloc(i64)

define i32 @main(i32 %count) {
  %region = call i8* @cofferdam_safe_alloc(i64 1)
  store i8 7, i8* %region, !cofferdam.safe !{}
  %attacks = icmp ugt i32 %count, 1
  br i1 %attacks, label %attack, label %done
attack:
  store i8 8, i8* %region
  br label %done
done:
  %byte = load i8, i8* %region, !cofferdam.safe !{}
  %status = zext i8 %byte to i32
  ret i32 %status
}
